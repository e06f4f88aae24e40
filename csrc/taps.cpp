// The order of operations on doubles decides the bytes, so it must not be changed.
#include "taps.h"

#include <algorithm>
#include <cmath>

namespace raydl {
namespace {

constexpr int kMostFractionBits = 22;

double triangle(double x) { return std::max(1 - std::abs(x), 0.0); }

double cubic(double x, double a) {
  x = std::abs(x);
  if (x < 1) return ((a + 2) * x - (a + 3)) * x * x + 1;
  return x < 2 ? ((a * x - 5 * a) * x + 8 * a) * x - 4 * a : 0;
}

double sinc(double x) { return x ? std::sin(x * M_PI) / (x * M_PI) : 1; }

class Sampler {
 public:
  Sampler(int before, int after, Filter filter, bool antialias)
      : size_(before),
        radius_(int(filter)),
        antialias_(antialias),
        scale_(double(before) / after),
        stretch_(antialias ? std::max(scale_, 1.0) : 1) {}

  int most_taps() const { return 2 * int(std::ceil(radius_ * stretch_)) + 1; }
  double largest() const { return largest_; }

  // Writes into `weights`, which must be zero, and returns the inputs that they are for.
  Range weigh(int output, double* weights) {
    const double centre = scale_ * (output + 0.5);
    return antialias_ ? average(centre, weights) : interpolate(centre - 0.5, weights);
  }

 private:
  double filter(double x) const {
    if (radius_ == 3) return x >= -3 && x < 3 ? sinc(x) * sinc(x / 3) : 0;
    return radius_ == 1 ? triangle(x) : cubic(x, antialias_ ? -0.5 : -0.75);
  }

  // The filter is cut off at the edges, and what is left is scaled to a sum of 1.
  Range average(double centre, double* weights) {
    const double reach = radius_ * stretch_, squeeze = 1 / stretch_;
    const int start = std::max(int(centre - reach + 0.5), 0);
    const int length = std::min(std::min(int(centre + reach + 0.5), size_) - start, most_taps());
    double sum = 0;
    for (int n = 0; n < length; ++n)
      sum += weights[n] = filter((start + n - centre + 0.5) * squeeze);
    for (int n = 0; n < length; ++n) largest_ = std::max(largest_, weights[n] /= sum);
    return {start, length};
  }

  // What lies past an edge is a copy of the last pixel.
  Range interpolate(double place, double* weights) {
    if (radius_ == 1) place = std::max(place, 0.0);
    const int base = std::min(int(std::floor(float(place))), size_ - 1);
    const double fraction = std::clamp(place - base, 0.0, 1.0);
    const int start = std::max(base + 1 - radius_, 0), last = std::min(base + radius_, size_ - 1);
    for (int offset = 1 - radius_; offset <= radius_; ++offset) {
      double& weight = weights[std::clamp(base + offset, start, last) - start];
      largest_ = std::max(largest_, weight += filter(offset - fraction));
    }
    return {start, last + 1 - start};
  }

  const int size_, radius_;
  const bool antialias_;
  const double scale_, stretch_;
  double largest_ = 0;
};

}  // namespace

Taps make_taps(int before, int after, Range kept, Filter filter, bool antialias) {
  Sampler sampler(before, after, filter, antialias);
  const size_t room = sampler.most_taps();
  std::vector<double> exact(after * room);
  std::vector<Range> inputs(after);
  // The largest weight on the whole axis sets the precision, even if its pixel is trimmed.
  for (int n = 0; n < after; ++n) inputs[n] = sampler.weigh(n, &exact[n * room]);

  Taps taps;
  while (taps.shift < kMostFractionBits && 0.5 + sampler.largest() * (2 << taps.shift) < 1 << 15) {
    ++taps.shift;
  }
  int start = before, stop = 0;
  for (int n = kept.start; n < kept.stop(); ++n) {
    start = std::min(start, inputs[n].start), stop = std::max(stop, inputs[n].stop());
    taps.count = std::max(taps.count, (inputs[n].length + 1) & ~1);
  }
  taps.inputs = {start, stop - start};
  taps.first.resize(kept.length);
  taps.weights.resize(size_t(kept.length) * taps.count);
  for (size_t n = 0; n < taps.first.size(); ++n) {
    const Range own = inputs[kept.start + n];
    taps.first[n] = own.start - start;
    for (int tap = 0; tap < own.length; ++tap) {
      const double scaled = exact[(kept.start + n) * room + tap] * (1 << taps.shift);
      taps.weights[n * taps.count + tap] = int16_t(scaled + std::copysign(0.5, scaled));
    }
  }
  return taps;
}

}  // namespace raydl
