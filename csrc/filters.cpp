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

// `line(tap)` gives the values that one weight is for.
template <typename Line>
void weigh(const std::vector<float>& weights, int length, float* __restrict sums, Line line) {
  for (size_t tap = 0; tap < weights.size(); ++tap) {
    const auto* from = line(int(tap));
    const float weight = weights[tap];
    for (int x = 0; x < length; ++x) sums[x] = (tap ? sums[x] : 0) + from[x] * weight;
  }
}

uint8_t saturated(float value) { return uint8_t(int(std::min(std::max(0.f, value), 255.f))); }

}  // namespace

void Passes::blur(In in, const std::vector<float>& down, const std::vector<float>& across,
                  Out out) const {
  check(in, out.height, out.width, out.channels), check(out, in.height, in.width, in.channels);
  require(down.size() % 2 && across.size() % 2, "a blur needs an odd number of weights");
  const int above = int(down.size() / 2), margin = int(across.size() / 2), width = in.width;
  std::vector<float> padded(size_t(width) + 2 * margin), memory(width);
  float *row = padded.data() + margin, *sums = memory.data();
  run([&] {
    for (int channel = 0; channel < in.channels; ++channel) {
      for (int y = 0; y < in.height; ++y) {
        weigh(down, width, row,
              [&](int tap) { return in.at(reflected(y + tap - above, in.height), 0, channel); });
        for (int n = 1; n <= margin; ++n) {
          row[-n] = row[reflected(-n, width)],
          row[width - 1 + n] = row[reflected(width - 1 + n, width)];
        }
        weigh(across, width, sums, [&](int tap) { return row + tap - margin; });
        std::transform(sums, sums + width, out.at(y, 0, channel),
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
