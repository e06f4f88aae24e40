// The weights of a resize along one axis, as torch computes them for uint8 images.
#pragma once

#include <vector>

#include "image.h"

namespace raydl {

enum class Filter { kBilinear = 1, kBicubic = 2, kLanczos = 3 };  // By their radius.

// Output `i` is the sum of `count` inputs from `first[i]` on, times their fixed-point weights.
struct Taps {
  Range inputs;  // Those that matter. `first` counts from their start.
  int count =
      0;  // Even, and padded with zero weights, which may lie up to `count` past the inputs.
  int shift = 0;  // The bits after a weight's binary point.
  std::vector<int> first;
  std::vector<int16_t> weights;

  int outputs() const { return int(first.size()); }
};

// For the outputs in `kept`, when `before` pixels become `after`.
Taps make_taps(int before, int after, Range kept, Filter filter, bool antialias);

}  // namespace raydl
