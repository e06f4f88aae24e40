// Entropy decoding of a progressive JPEG, whose scans each add some bits of some coefficients.
#pragma once

#include "bits.h"
#include "coefficients.h"

namespace raydl {

class ProgressiveReader {
 public:
  explicit ProgressiveReader(bool use_bmi2) : use_bmi2_(use_bmi2) {}

  // Decodes the MCUs in `down` and `across`. False if the data or the index is irregular.
  bool read(const JpegFile& file, Range down, Range across, const Coefficients& out, Index& index);

 private:
  enum class Kind { kFirstDc, kFurtherDc, kFirstAc, kFurtherAc };
  struct Cursor {
    Bits bits;
    int predictions[3];
    int empty_blocks;  // The next blocks that have no new coefficient.
  };

  bool build_tables();
  bool read_scan(Index& index, size_t first_checkpoint, bool has_index);
  template <Kind kKind>
  inline bool read_run(int row, Range columns);
  inline bool read_any_run(int row, Range columns);
  bool read_any_run_with_bmi2(int row, Range columns);
  bool read_row(int row);
  bool is_at_end_of(int interval) const;

  inline bool first_dc(Cursor& cursor, int component, int16_t* out) const;
  inline bool first_ac(Cursor& cursor, uint64_t& nonzero, int16_t* out) const;
  inline bool further_ac(Cursor& cursor, uint64_t& nonzero, int16_t* out) const;
  inline int16_t* kept_block(int component, int row, int column);

  const bool use_bmi2_;
  const JpegFile* file_ = nullptr;
  const Scan* scan_ = nullptr;
  const Coefficients* out_ = nullptr;
  Range down_, across_;
  HuffmanTable dc_tables_[2], ac_table_;
  Cursor cursor_;

  // For every block, a bit for each coefficient that is not zero. Later scans cannot be passed
  // over without them, but need no values.
  Scratch<uint64_t> memory_;
  uint64_t* nonzero_[3];
  int16_t discarded_[kPairSize] = {};  // Stands for all blocks that are not wanted.
};

}  // namespace raydl
