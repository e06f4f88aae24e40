// The structure of an ordinary JPEG file: baseline, 8 bits, one scan, and nothing out of place.
#pragma once

#include <vector>

#include "image.h"

namespace raydl {

// Where each coefficient of the zigzag order lies in a block of 8 by 8.
constexpr uint8_t kZigzag[64] = {0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,
                                 12, 19, 26, 33, 40, 48, 41, 34, 27, 20, 13, 6,  7,  14, 21, 28,
                                 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23, 30, 37, 44, 51,
                                 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};

// As it is stored: the number of codes of each length, and then their symbols.
struct HuffmanSpec {
  const uint8_t* counts = nullptr;
  const uint8_t* symbols = nullptr;
};

struct Component {
  int across = 1, down = 1;  // Its blocks in a minimum coded unit (MCU).
  int dc_table = 0, ac_table = 0;
  int16_t quantization[64] = {};
};

struct JpegFile {
  int height = 0, width = 0;
  int component_count = 0;  // Grey, or Y, Cb and Cr.
  Component components[3];
  HuffmanSpec dc_tables[2], ac_tables[2];
  int restart_interval = 0;  // In MCUs. Without restart markers, it is all of them.

  // The coded data without its markers and stuffed bytes, and then `kScanPadding` bytes more.
  const uint8_t* scan = nullptr;
  std::vector<size_t> intervals;  // Where each starts in `scan`, and where the last ends.

  int mcu_height() const { return 8 * components[0].down; }
  int mcu_width() const { return 8 * components[0].across; }
  int mcus_across() const { return ceil_div(width, mcu_width()); }
  int mcu_count() const { return mcus_across() * ceil_div(height, mcu_height()); }
};

// More than the longest MCU, so that the end of the data is checked once for each.
constexpr size_t kScanPadding = 2048;

// False for any other kind of file. The result points into `data` and `scratch`.
bool read_jpeg(const uint8_t* data, size_t size, Scratch<uint8_t>& scratch, JpegFile& file);

}  // namespace raydl
