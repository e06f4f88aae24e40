// Where entropy decoding leaves the coefficients of blocks for the inverse DCT.
#pragma once

#include <algorithm>
#include <array>

#include "jpeg_file.h"

namespace raydl {

// Blocks lie in pairs, side by side, so that one vector holds a row of both.
constexpr int kPairSize = 128;

// Where a coefficient of the zigzag order lies in its pair. Past the last, it is the last again:
// the end of a block can then write its zero like any other value.
inline constexpr std::array<uint8_t, 256> kPlaces = [] {
  std::array<uint8_t, 256> places = {};
  for (int n = 0; n < 256; ++n) {
    const int natural = kZigzag[std::min(n, 63)];
    places[n] = uint8_t(natural / 8 * 16 + natural % 8);
  }
  return places;
}();

// The blocks of a rectangle of MCUs. Rows and columns count from its corner.
class Coefficients {
 public:
  // They start as zeros.
  Coefficients(const JpegFile& file, int mcus_down, int mcus_across, Scratch<int16_t>& scratch) {
    size_t size = 0;
    for (int n = 0; n < file.component_count; ++n) {
      const Component& own = file.components[n];
      starts_[n] = size;
      row_sizes_[n] = size_t(kPairSize) * ceil_div(own.across * mcus_across, 2);
      size += row_sizes_[n] * own.down * mcus_down;
    }
    data_ = scratch.reserve(size);
    std::fill_n(data_, size, 0);
  }

  int16_t* row(int component, int row) const {
    return data_ + starts_[component] + row * row_sizes_[component];
  }
  static int16_t* block(int16_t* row, unsigned column) {
    return row + column / 2 * kPairSize + column % 2 * 8;
  }

 private:
  int16_t* data_;
  size_t starts_[3] = {}, row_sizes_[3] = {};
};

}  // namespace raydl
