#include <algorithm>
#include <cmath>

#include "passes.h"

namespace raydl {
namespace {

// The mirror lies on the outermost pixel.
int reflected(int place, int size) {
  if (place >= 0 && place < size) return place;
  const int period = std::max(2 * size - 2, 1), within = std::abs(place) % period;
  return within < size ? within : period - within;
}

constexpr int kBlock = 32;  // Sums that stay in registers over all the taps.

// `lines` has the values that each weight is for. All go on to a whole number of blocks.
void weigh(const std::vector<float>& weights, const std::vector<const float*>& lines, int length,
           float* out) {
  for (int start = 0; start < length; start += kBlock) {
    float sums[kBlock] = {};
    for (size_t tap = 0; tap < weights.size(); ++tap) {
#pragma GCC unroll 32
      for (int n = 0; n < kBlock; ++n) sums[n] += lines[tap][start + n] * weights[tap];
    }
    std::copy_n(sums, kBlock, out + start);
  }
}

uint8_t saturated(float value) { return uint8_t(int(std::min(std::max(0.f, value), 255.f))); }

}  // namespace

void Passes::blur(In in, const std::vector<float>& down, const std::vector<float>& across,
                  Out out) const {
  check(in, out.height, out.width, out.channels), check(out, in.height, in.width, in.channels);
  require(down.size() % 2 && across.size() % 2, "a blur needs an odd number of weights");
  const int above = int(down.size() / 2), margin = int(across.size() / 2), width = in.width;
  const size_t step = size_t(width) + kBlock;
  std::vector<float> plane(step * in.height), padded(step + 2 * margin), sums(step);
  std::vector<const float*> rows(down.size()), shifted(across.size());
  for (size_t tap = 0; tap < shifted.size(); ++tap) shifted[tap] = &padded[tap];
  float* row = &padded[margin];
  run([&] {
    for (int channel = 0; channel < in.channels; ++channel) {
      for (int y = 0; y < in.height; ++y)
        std::copy_n(in.at(y, 0, channel), width, &plane[y * step]);
      for (int y = 0; y < in.height; ++y) {
        for (size_t tap = 0; tap < rows.size(); ++tap) {
          rows[tap] = &plane[reflected(y + int(tap) - above, in.height) * step];
        }
        weigh(down, rows, width, row);
        for (int n = 1; n <= margin; ++n) {
          row[-n] = row[reflected(-n, width)];
          row[width - 1 + n] = row[reflected(width - 1 + n, width)];
        }
        weigh(across, shifted, width, sums.data());
        std::transform(sums.data(), sums.data() + width, out.at(y, 0, channel),
                       [](float sum) { return saturated(std::nearbyint(sum)); });
      }
    }
  });
}

// Away from a blur with a weight of 5 in the middle and of 1 around it. The border stays.
void Passes::sharpen(In in, float rest, Out out) const {
  check(in, out.height, out.width, out.channels), check(out, in.height, in.width, in.channels);
  run([=] {
    for (int channel = 0; channel < in.channels; ++channel) {
      for (int y = 0; y < in.height; ++y) {
        const uint8_t* middle = in.at(y, 0, channel);
        uint8_t* __restrict to = out.at(y, 0, channel);
        std::copy_n(middle, in.width, to);
        if (y == 0 || y == in.height - 1) continue;
        const uint8_t *upper = middle - in.row_step, *lower = middle + in.row_step;
        for (int x = 1; x < in.width - 1; ++x) {
          int sum = 4 * middle[x];
          for (int n = x - 1; n <= x + 1; ++n) sum += upper[n] + middle[n] + lower[n];
          to[x] = saturated(middle[x] + (std::nearbyint(sum / 13.f) - middle[x]) * rest);
        }
      }
    }
  });
}

}  // namespace raydl
