// The extension module `raydl._native`. Its stub, `_native.pyi`, describes the arguments.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <climits>
#include <mutex>

#include "chunks.h"
#include "passes.h"
#include "render.h"
#include "sequences.h"

namespace nb = nanobind;

// A NumPy array becomes an `Image`, and is held for as long as its caster lives.
template <typename T>
struct nb::detail::type_caster<raydl::Image<T>> {
  NB_TYPE_CASTER(raydl::Image<T>, const_name("numpy.ndarray"))

  template <typename Flags>
  bool from_python(handle source, Flags, cleanup_list*) noexcept {
    if (!try_cast(source, array, false)) return false;
    if (std::max({array.shape(0), array.shape(1), array.shape(2)}) > INT_MAX) return false;
    value = {array.data(),    int(array.shape(0)), int(array.shape(1)), int(array.shape(2)),
             array.stride(0), array.stride(1),     array.stride(2)};
    return true;
  }

  ndarray<T, ndim<3>, device::cpu> array;
};

namespace raydl {
namespace {

// One huge image must not leave its working memory behind.
constexpr int64_t kMostPixelsKept = 1 << 24;

Axis as_axis(nb::handle value) {
  const auto [start, length, size, kept_start, kept_length, flip] =
      nb::cast<std::array<int, 6>>(value);
  return {{start, length}, size, {kept_start, kept_length}, flip != 0};
}

// The tuple keeps the memory of the file and the arrays alive.
Task as_task(const nb::tuple& given) {
  require(given.size() == 8, "a task has 8 parts");
  Task task;
  if (nb::isinstance<nb::bytes>(given[0])) {
    const auto file = nb::borrow<nb::bytes>(given[0]);
    task.source = Jpeg{(const uint8_t*)file.data(), file.size(), nb::cast<bool>(given[1])};
  } else {
    task.source = nb::cast<Image<const uint8_t>>(given[0]);
  }
  task.down = as_axis(given[2]), task.across = as_axis(given[3]);
  const int radius = nb::cast<int>(given[4]);
  require(radius >= 1 && radius <= 3, "there is no such filter");
  task.filter = Filter(radius), task.antialias = nb::cast<bool>(given[5]);
  if (given[7].is_none()) {
    task.target = nb::cast<Image<uint8_t>>(given[6]);
  } else {
    task.target = nb::cast<Image<float>>(given[6]);
    std::tie(task.gain, task.bias) =
        nb::cast<std::pair<std::vector<float>, std::vector<float>>>(given[7]);
  }
  return task;
}

template <typename T>
using Dense = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void find_array_chunks(Dense<const int64_t> ends, Dense<const int64_t> indices,
                       Dense<int64_t> chunks) {
  require(indices.size() == chunks.size(), "each index needs a result");
  nb::gil_scoped_release unlocked;
  find_chunks(ends.data(), ends.size(), indices.data(), indices.size(), chunks.data());
}

class Kernels : public Passes {
 public:
  explicit Kernels(bool portable)
      : Passes(!portable && avx2()), primitives_(!portable && avx2() ? *avx2() : kPortable) {}

  std::pair<std::vector<int>, double> render(const std::vector<nb::tuple>& given) {
    std::vector<Task> tasks;
    for (const nb::tuple& each : given) tasks.push_back(as_task(each));

    nb::gil_scoped_release unlocked;
    std::lock_guard one_at_a_time(mutex_);
    if (!renderer_) renderer_.emplace(primitives_);
    renderer_->decode_seconds = 0;
    std::vector<int> declined;
    int64_t largest = 0;
    for (size_t n = 0; n < tasks.size(); ++n) {
      const Task& task = tasks[n];
      if (!renderer_->render(task)) declined.push_back(int(n));
      largest = std::max(largest, int64_t(task.down.window.length) * task.across.window.length);
    }
    const double seconds = renderer_->decode_seconds;
    if (largest > kMostPixelsKept) renderer_.reset();
    return {declined, seconds};
  }

  bool is_sound_jpeg(const nb::bytes& file) {
    const auto* data = (const uint8_t*)file.data();
    const size_t size = file.size();

    nb::gil_scoped_release unlocked;
    std::lock_guard one_at_a_time(mutex_);
    if (!renderer_) renderer_.emplace(primitives_);
    const bool is_sound = renderer_->is_sound(data, size);
    if (size > kMostPixelsKept) renderer_.reset();
    return is_sound;
  }

 private:
  const Primitives& primitives_;
  std::optional<Renderer> renderer_;
  std::mutex mutex_;
};

}  // namespace
}  // namespace raydl

NB_MODULE(_native, module) {
  using raydl::Kernels;
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<Kernels>(module, "Kernels")
      .def(nb::init<bool>(), nb::arg("portable") = false)
      .def("render", &Kernels::render)
      .def("is_sound_jpeg", &Kernels::is_sound_jpeg)
      .def("look_up", &Kernels::look_up, unlocked)
      .def("count", &Kernels::count, unlocked)
      .def("grey", &Kernels::grey, unlocked)
      .def("saturate", &Kernels::saturate, unlocked)
      .def("shift_hue", &Kernels::shift_hue, unlocked)
      .def("blur", &Kernels::blur, unlocked)
      .def("sharpen", &Kernels::sharpen, unlocked)
      .def("warp", &Kernels::warp<uint8_t>, unlocked)
      .def("warp", &Kernels::warp<float>, unlocked);

  module.def("find_chunks", &raydl::find_array_chunks, nb::arg(), nb::arg(), nb::arg().noconvert());

  using raydl::Playback;
  nb::class_<Playback>(module, "Playback")
      .def_ro("unplayed", &Playback::unplayed)
      .def_ro("played", &Playback::played)
      .def_ro("pass_number", &Playback::pass)
      .def_ro("playing", &Playback::playing)
      .def_ro("began", &Playback::began)
      .def_ro("chosen_in", &Playback::chosen_in)
      .def_ro("turn", &Playback::turn);
  module.def("play_sequences", &raydl::play_sequences, unlocked);
}
