// The structure of an ordinary JPEG file: baseline or progressive, and nothing out of place.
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
  int16_t quantization[64] = {};
};

struct Scan {
  Range components;
  HuffmanSpec dc_tables[2], ac_tables[2];
  int dc_table_of[3] = {}, ac_table_of[3] = {};  // By component.

  Range band;                  // The coefficients that it codes, in the zigzag order.
  int low_bit = 0;             // The lowest of their bits that it gives.
  bool is_refinement = false;  // Whether earlier scans gave all the higher ones.

  // A unit is an MCU, or a block if the scan has one component.
  int units_down = 0, units_across = 0;
  int restart_interval = 0;  // In units. Without restart markers, it is all of them.

  // The coded data without its markers and stuffed bytes, and then `kScanPadding` bytes more.
  const uint8_t* data = nullptr;
  std::vector<size_t> intervals;  // Where each starts in `data`, and where the last ends.
};

struct JpegFile {
  int height = 0, width = 0;
  int component_count = 0;  // Grey, or Y, Cb and Cr.
  Component components[3];
  bool is_progressive = false;
  std::vector<Scan> scans;  // Together they give each bit of each coefficient once.

  int mcus_down() const { return ceil_div(height, 8 * components[0].down); }
  int mcus_across() const { return ceil_div(width, 8 * components[0].across); }
  int mcu_count() const { return mcus_down() * mcus_across(); }
};

// More than the longest MCU, so that the end of the data is checked once for each.
constexpr size_t kScanPadding = 2048;

// False for any other kind of file. The result points into `data` and `scratch`.
bool read_jpeg(const uint8_t* data, size_t size, Scratch<uint8_t>& scratch, JpegFile& file);

}  // namespace raydl
