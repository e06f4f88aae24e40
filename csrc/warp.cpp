// Bilinear warps round as torch's `grid_sample` does.
#include <algorithm>
#include <cmath>
#include <type_traits>

#include "passes.h"

namespace raydl {
namespace {

constexpr int kLongestSide = 1 << 23;  // Floats count this far in halves.

template <typename T>
T as_pixel(float value) {
  if constexpr (std::is_floating_point_v<T>) return value;
  return T(std::min(std::max(0.f, value), 255.f));
}

// -1 outside. It takes any float, so that no matrix leads out of bounds.
int pixel_at(float place, int size) {
  const int found = int(std::min(std::max(0.f, place + 1), size + 1.f)) - 1;
  return found < size ? found : -1;
}

template <typename T>
void pick(Image<const T> in, const float* xs, const float* ys, const float* fill, Image<T> row) {
  constexpr int kAtOnce = 256;
  constexpr ptrdiff_t kOutside = PTRDIFF_MIN;
  for (int start = 0; start < row.width; start += kAtOnce) {
    const int count = std::min(row.width - start, kAtOnce);
    ptrdiff_t offsets[kAtOnce];
    for (int n = 0; n < count; ++n) {
      const int y = pixel_at(ys[start + n], in.height), x = pixel_at(xs[start + n], in.width);
      offsets[n] = (y | x) < 0 ? kOutside : y * in.row_step + x;
    }
    for (int channel = 0; channel < in.channels; ++channel) {
      const T *from = in.at(0, 0, channel), outside = as_pixel<T>(fill[channel]);
      T* to = row.at(0, start, channel);
      for (int n = 0; n < count; ++n) {
        to[n] = offsets[n] == kOutside ? outside : from[offsets[n]];
      }
    }
  }
}

// To between -1 and 1 and back, which is not exact.
float as_sampled(float place, int size) {
  return std::fma(place * float(2.0 / size) - 1 + 1, size / 2.f, -0.5f);
}

template <typename T>
void interpolate(Image<const T> in, const float* xs, const float* ys, const float* fill,
                 Image<T> row) {
  for (int column = 0; column < row.width; ++column) {
    const float x = std::min(std::max(-2.f, as_sampled(xs[column], in.width)), float(in.width));
    const float y = std::min(std::max(-2.f, as_sampled(ys[column], in.height)), float(in.height));
    const int left = int(std::floor(x)), top = int(std::floor(y));
    const float east = x - left, west = 1 - east, south = y - top, north = 1 - south;
    const bool is_inside = left >= 0 && top >= 0 && left + 1 < in.width && top + 1 < in.height;
    for (int channel = 0; channel < in.channels; ++channel) {
      const auto at = [&](int down, int across) {
        const bool exists = is_inside || (Range{top + down, 1}.lies_in(in.height) &&
                                          Range{left + across, 1}.lies_in(in.width));
        return exists ? *in.at(top + down, left + across, channel) - fill[channel] : 0.f;
      };
      const float upper = std::fma(at(0, 1), north * east, at(0, 0) * (north * west));
      const float value =
          std::fma(at(1, 1), south * east, std::fma(at(1, 0), south * west, upper)) + fill[channel];
      *row.at(0, column, channel) =
          as_pixel<T>(std::is_integral_v<T> ? std::nearbyint(value) : value);
    }
  }
}

}  // namespace

template <typename T>
void Passes::warp(Image<const T> in, std::array<float, 6> inverse, bool is_bilinear,
                  const std::vector<float>& fill, Image<T> out) const {
  check(in, in.height, in.width, out.channels), check(out, out.height, out.width, int(fill.size()));
  require(std::max(in.height, in.width) < kLongestSide, "an image is too long to warp");
  std::vector<float> memory(2 * size_t(out.width));
  float *xs = memory.data(), *ys = xs + out.width;
  run([=, fill = fill.data()] {
    for (int y = 0; y < out.height; ++y) {
      for (int x = 0; x < out.width; ++x) {
        xs[x] = inverse[0] * (x + 0.5f) + (inverse[1] * (y + 0.5f) + inverse[2]);
        ys[x] = inverse[3] * (x + 0.5f) + (inverse[4] * (y + 0.5f) + inverse[5]);
      }
      const Image<T> row = out.cut({y, 1}, {0, out.width});
      is_bilinear ? interpolate(in, xs, ys, fill, row) : pick(in, xs, ys, fill, row);
    }
  });
}

template void Passes::warp(In, std::array<float, 6>, bool, const std::vector<float>&, Out) const;
template void Passes::warp(Image<const float>, std::array<float, 6>, bool,
                           const std::vector<float>&, Image<float>) const;

}  // namespace raydl
