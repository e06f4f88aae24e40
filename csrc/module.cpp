// The extension module `raydl._native`. Its stub, `_native.pyi`, describes the arguments.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <climits>
#include <mutex>

#include "render.h"
#include "sample.h"

namespace nb = nanobind;

namespace raydl {
namespace {

// One huge image must not leave its working memory behind.
constexpr int64_t kMostPixelsKept = 1 << 24;

using AnyArray = nb::ndarray<nb::ro, nb::ndim<3>, nb::device::cpu>;
using WritableArray = nb::ndarray<nb::ndim<3>, nb::device::cpu>;

template <typename T, typename Array>
Image<T> as_image(const Array& array) {
  if (array.dtype() != nb::dtype<std::remove_const_t<T>>()) throw nb::type_error("wrong dtype");
  if (std::max({array.shape(0), array.shape(1), array.shape(2)}) > INT_MAX) {
    throw nb::value_error("an image is too large");
  }
  return {static_cast<T*>(array.data()),
          int(array.shape(0)),
          int(array.shape(1)),
          int(array.shape(2)),
          array.stride(0),
          array.stride(1),
          array.stride(2)};
}

Axis as_axis(nb::handle value) {
  const auto [start, length, size, kept_start, kept_length, flip] =
      nb::cast<std::array<int, 6>>(value);
  return {{start, length}, size, {kept_start, kept_length}, flip != 0};
}

class Kernels {
 public:
  explicit Kernels(bool portable) : primitives_(portable || !avx2() ? kPortable : *avx2()) {}

  const char* instructions() const { return &primitives_ == &kPortable ? "portable" : "AVX2"; }

  std::pair<std::vector<int>, double> render(const std::vector<nb::tuple>& given) {
    std::vector<AnyArray> arrays;  // While they are held, their memory cannot be moved or freed.
    std::vector<Task> tasks;
    for (const nb::tuple& each : given) tasks.push_back(parse(each, arrays));

    nb::gil_scoped_release unlocked;
    std::lock_guard one_at_a_time(mutex_);
    std::vector<int> declined;
    if (!renderer_) renderer_.emplace(primitives_);
    renderer_->decode_seconds = 0;
    int64_t largest = 0;
    for (size_t n = 0; n < tasks.size(); ++n) {
      if (!renderer_->render(tasks[n])) declined.push_back(int(n));
      largest =
          std::max(largest, int64_t(tasks[n].down.window.length) * tasks[n].across.window.length);
    }
    const double seconds = renderer_->decode_seconds;
    if (largest > kMostPixelsKept) renderer_.reset();
    return {declined, seconds};
  }

  void sample(AnyArray in, AnyArray grid, WritableArray out) const {
    const auto source = as_image<const float>(in), points = as_image<const float>(grid);
    const auto target = as_image<float>(out);
    nb::gil_scoped_release unlocked;
    raydl::sample(source, points, target, &primitives_ != &kPortable);
  }

 private:
  static Task parse(const nb::tuple& given, std::vector<AnyArray>& arrays) {
    if (given.size() != 8) throw nb::value_error("a task has 8 parts");
    Task task;
    if (nb::isinstance<nb::bytes>(given[0])) {
      const auto file = nb::borrow<nb::bytes>(given[0]);
      task.source = Jpeg{(const uint8_t*)file.data(), file.size(), nb::cast<bool>(given[1])};
    } else {
      task.source =
          as_image<const uint8_t>(arrays.emplace_back(nb::cast<AnyArray>(given[0], false)));
    }
    task.down = as_axis(given[2]), task.across = as_axis(given[3]);
    task.filter = nb::cast<bool>(given[4]) ? Filter::kBicubic : Filter::kBilinear;
    task.antialias = nb::cast<bool>(given[5]);
    const auto target = nb::cast<WritableArray>(given[6], false);
    arrays.emplace_back(target);
    if (given[7].is_none()) {
      task.target = as_image<uint8_t>(target);
    } else {
      task.target = as_image<float>(target);
      std::tie(task.gain, task.bias) =
          nb::cast<std::pair<std::vector<float>, std::vector<float>>>(given[7]);
    }
    return task;
  }

  const Primitives& primitives_;
  std::optional<Renderer> renderer_;
  std::mutex mutex_;
};

}  // namespace
}  // namespace raydl

NB_MODULE(_native, module) {
  nb::class_<raydl::Kernels>(module, "Kernels")
      .def(nb::init<bool>(), nb::arg("portable") = false)
      .def_prop_ro("instructions", &raydl::Kernels::instructions)
      .def("render", &raydl::Kernels::render)
      .def("sample", &raydl::Kernels::sample);
}
