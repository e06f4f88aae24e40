// Entropy decoding of a baseline JPEG: from its one scan to the coefficients of some of its blocks.
#pragma once

#include "bits.h"
#include "coefficients.h"

namespace raydl {

class ScanReader {
 public:
  explicit ScanReader(bool use_bmi2) : use_bmi2_(use_bmi2) {}

  // False if a Huffman table or the index is unusable. Both arguments must outlive the reading.
  bool open(const JpegFile& file, Index& index);

  // Decodes a run of MCUs in one row, after any earlier run. False if the data is irregular.
  bool read(Range mcus, const Coefficients& out);

  // Passes over all that is left, unless the index was full. False if the data is irregular.
  //
  // The codes fall back into step after lost bytes, so the loss shows only when the data runs out.
  bool finish();

 private:
  struct Block {  // Of an MCU.
    int component, row, column, across;
    const HuffmanTable *dc, *ac;
    int16_t* out;  // The row of blocks that it goes to.
  };

  template <bool kKeep>
  inline bool walk(int count, int done);
  template <bool kKeep>
  inline bool walk_to(int stop);
  inline bool advance(Range mcus);
  bool advance_with_bmi2(Range mcus);
  void begin_interval(int number);
  void end_interval();

  int mcu_of_checkpoint(int number) const;
  void add_checkpoint();
  void jump_towards(int mcu);

  const bool use_bmi2_;
  const Scan* scan_ = nullptr;
  HuffmanTable dc_tables_[2], ac_tables_[2];
  Block blocks_[6];
  int block_count_ = 0;

  Index* index_ = nullptr;
  bool has_index_ = false;
  int checkpoints_a_row_ = 0;
  int next_checkpoint_ = 0;  // The MCU at which one is due.

  Bits bits_;
  int mcu_ = 0, interval_ = 0;
  bool has_stray_bytes_ = false;
  int16_t predictions_[3];  // The last DC value of each component.
};

}  // namespace raydl
