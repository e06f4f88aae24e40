// Entropy decoding: from a JPEG's coded data to the coefficients of some of its blocks.
#pragma once

#include "huffman.h"

namespace raydl {

// Blocks lie in pairs, side by side, so that one vector holds a row of both.
constexpr int kPairSize = 128;

class ScanReader {
 public:
  // False if a Huffman table is unusable. `file` must stay as it is while it is read.
  bool open(const JpegFile& file, bool use_bmi2);

  // Decodes a run of MCUs that lies after any earlier one. False if the data is irregular.
  //
  // `rows` has, for each component, one or two rows of blocks, which must hold zeros.
  bool read(Range mcus, int16_t* const (&rows)[3][2]);

  // Passes over all that is left. False if the data is irregular.
  //
  // The codes fall back into step after lost bytes, so the loss shows only when the data runs out.
  bool finish();

 private:
  struct Bits {
    uint64_t word;  // The next bit is at the top.
    const uint8_t* next;
    unsigned count;

    inline void refill();
    inline void drop(unsigned bits);
    inline int16_t take(Symbol symbol);
  };
  struct Block {  // Of an MCU.
    int component, row, column, across;
    const HuffmanTable *dc, *ac;
  };
  using Rows = int16_t* const (*)[2];

  template <bool kKeep>
  inline bool walk(int count, Rows rows, int done);
  template <bool kKeep>
  inline bool walk_to(int stop, Rows rows);
  inline bool advance(Range mcus, Rows rows);
  bool advance_with_bmi2(Range mcus, Rows rows);
  void begin_interval(int number);
  void end_interval();

  const JpegFile* file_ = nullptr;
  bool use_bmi2_ = false;
  HuffmanTable dc_tables_[2], ac_tables_[2];
  Block blocks_[6];
  int block_count_ = 0;

  Bits bits_;
  int mcu_ = 0, interval_ = 0;
  bool has_stray_bytes_ = false;
  int16_t predictions_[3];  // The last DC value of each component.
};

}  // namespace raydl
