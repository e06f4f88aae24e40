// The extension module `raydl._native`. Its stub, `_native.pyi`, describes the arguments.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <climits>
#include <mutex>

#include "bind_examples.h"
#include "chunks.h"
#include "clouds.h"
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
// More than one core can count on finding in a cache again.
constexpr int64_t kMostFloatsCached = 1 << 22;

Axis as_axis(nb::handle value) {
  const auto [start, length, size, kept_start, kept_length, flip] =
      nb::cast<std::array<int, 6>>(value);
  return {{start, length}, size, {kept_start, kept_length}, flip != 0};
}

Index as_index(const nb::bytes& given) {
  Index index(given.size() / sizeof(Checkpoint));
  std::copy_n(given.c_str(), index.size() * sizeof(Checkpoint), (char*)index.data());
  return index;
}

nb::bytes as_bytes(const Index& index) {
  return nb::bytes(index.data(), index.size() * sizeof(Checkpoint));
}

// The tuple keeps the memory of the file and the arrays alive. A file's index goes to `index`.
Task as_task(const nb::tuple& given, Index& index) {
  require(given.size() == 7, "a task has 7 parts");
  Task task;
  if (nb::isinstance<nb::tuple>(given[0])) {
    const auto jpeg = nb::borrow<nb::tuple>(given[0]);
    require(jpeg.size() == 4, "a JPEG has 4 parts");
    const auto file = nb::cast<nb::bytes>(jpeg[0]);
    index = as_index(nb::cast<nb::bytes>(jpeg[3]));
    task.source = Jpeg{(const uint8_t*)file.data(), file.size(), nb::cast<int>(jpeg[1]),
                       nb::cast<bool>(jpeg[2]), &index};
  } else {
    task.source = nb::cast<Image<const uint8_t>>(given[0]);
  }
  task.down = as_axis(given[1]), task.across = as_axis(given[2]);
  const int radius = nb::cast<int>(given[3]);
  require(radius >= 1 && radius <= 3, "there is no such filter");
  task.filter = Filter(radius), task.antialias = nb::cast<bool>(given[4]);
  if (given[6].is_none()) {
    task.target = nb::cast<Image<uint8_t>>(given[5]);
  } else {
    task.target = nb::cast<Image<float>>(given[5]);
    std::tie(task.gain, task.bias) =
        nb::cast<std::pair<std::vector<float>, std::vector<float>>>(given[6]);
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

template <typename T>
using Rows = nb::ndarray<T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

Cloud as_cloud(const Rows<const float>& points) {
  require(points.shape(1) >= 3, "points need x, y and z");
  return {points.data(), points.shape(0), points.shape(1)};
}

void move_array_points(Rows<const float> points, std::array<float, 12> matrix, Rows<float> out) {
  require(out.size() == points.size(), "each point needs a result");
  move_points(as_cloud(points), matrix, out.data());
}

void find_array_inside(Rows<const float> points, std::vector<float> low, std::vector<float> high,
                       Dense<bool> is_inside) {
  require(low.size() == high.size() && low.size() / 2 == 1, "limits are for two or three axes");
  require(is_inside.size() == points.shape(0), "each point needs a result");
  find_inside(as_cloud(points), low, high, is_inside.data());
}

void keep_array_points(Rows<const float> points, Dense<const bool> is_kept, Rows<float> out) {
  require(is_kept.size() == points.shape(0), "each point needs a choice");
  const size_t count = std::count(is_kept.data(), is_kept.data() + is_kept.size(), true);
  require(out.size() == count * points.shape(1), "each kept point needs a place");
  keep_points(as_cloud(points), is_kept.data(), out.data());
}

// The best that the processor has, up to what is named.
const Primitives& primitives_up_to(const std::string& name) {
  require(name == "avx512" || name == "avx2" || name == "portable", "no such instructions");
  if (name == "avx512" && avx512()) return *avx512();
  if (name != "portable" && avx2()) return *avx2();
  return kPortable;
}

// A measure of the working memory that a task needs.
int64_t stored_pixels(const Task& task) {
  const Jpeg* jpeg = std::get_if<Jpeg>(&task.source);
  const int shrink = jpeg ? jpeg->shrink : 1;
  return int64_t(task.down.window.length) * task.across.window.length * shrink * shrink;
}

void mark_if_outgrowing_the_cache(std::vector<Task>& tasks) {
  int64_t floats = 0;
  for (const Task& task : tasks) {
    if (const auto* out = std::get_if<Image<float>>(&task.target)) {
      floats += int64_t(out->height) * out->width * out->channels;
    }
  }
  for (Task& task : tasks) task.outgrows_the_cache = floats > kMostFloatsCached;
}

class Kernels : public Passes {
 public:
  explicit Kernels(const std::string& instructions)
      : Passes(&primitives_up_to(instructions) != &kPortable),
        primitives_(primitives_up_to(instructions)) {}

  nb::tuple render(const std::vector<nb::tuple>& given) {
    std::vector<Task> tasks;
    std::vector<Index> indexes(given.size());
    std::vector<bool> had_index;
    for (size_t n = 0; n < given.size(); ++n) {
      tasks.push_back(as_task(given[n], indexes[n]));
      had_index.push_back(!indexes[n].empty());
    }
    mark_if_outgrowing_the_cache(tasks);
    std::vector<bool> is_done;
    const double seconds = run(tasks, is_done);

    nb::list declined;
    nb::dict new_indexes;
    for (size_t n = 0; n < tasks.size(); ++n) {
      if (!is_done[n]) {
        declined.append(n);
      } else if (!had_index[n] && !indexes[n].empty()) {
        new_indexes[nb::int_(n)] = as_bytes(indexes[n]);
      }
    }
    return nb::make_tuple(declined, new_indexes, seconds);
  }

  nb::bytes make_index(const nb::bytes& file) {
    const auto* data = (const uint8_t*)file.data();
    const size_t size = file.size();
    Index index;
    {
      nb::gil_scoped_release unlocked;
      std::lock_guard one_at_a_time(mutex_);
      if (!renderer_) renderer_.emplace(primitives_);
      index = renderer_->make_index(data, size).value_or(Index());
      if (size > kMostPixelsKept) renderer_.reset();
    }
    return as_bytes(index);
  }

 private:
  // Returns the seconds spent on decoding.
  double run(const std::vector<Task>& tasks, std::vector<bool>& is_done) {
    nb::gil_scoped_release unlocked;
    std::lock_guard one_at_a_time(mutex_);
    if (!renderer_) renderer_.emplace(primitives_);
    renderer_->decode_seconds = 0;
    int64_t largest = 0;
    for (const Task& task : tasks) {
      is_done.push_back(renderer_->render(task));
      largest = std::max(largest, stored_pixels(task));
    }
    const double seconds = renderer_->decode_seconds;
    if (largest > kMostPixelsKept) renderer_.reset();
    return seconds;
  }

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
      .def(nb::init<const std::string&>(), nb::arg("instructions") = "avx512")
      .def("render", &Kernels::render)
      .def("make_index", &Kernels::make_index)
      .def("look_up", &Kernels::look_up, unlocked)
      .def("count", &Kernels::count, unlocked)
      .def("grey", &Kernels::grey, unlocked)
      .def("saturate", &Kernels::saturate, unlocked)
      .def("shift_hue", &Kernels::shift_hue, unlocked)
      .def("from_yuv", &Kernels::from_yuv, unlocked)
      .def("blur", &Kernels::blur, unlocked)
      .def("sharpen", &Kernels::sharpen, unlocked)
      .def("warp", &Kernels::warp<uint8_t>, unlocked)
      .def("warp", &Kernels::warp<float>, unlocked);

  module.def("find_chunks", &raydl::find_array_chunks, nb::arg(), nb::arg(), nb::arg().noconvert());
  module.def("move_points", &raydl::move_array_points, nb::arg(), nb::arg(), nb::arg().noconvert(),
             unlocked);
  module.def("find_inside", &raydl::find_array_inside, nb::arg(), nb::arg(), nb::arg(),
             nb::arg().noconvert(), unlocked);
  module.def("keep_points", &raydl::keep_array_points, nb::arg(), nb::arg(), nb::arg().noconvert(),
             unlocked);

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
  module.def("read_features", &raydl::read_features);
}
