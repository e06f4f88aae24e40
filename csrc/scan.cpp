// Most of decoding is spent here, in one chain: look up a code, shift it out, look up the next.
// So everything else is kept off that chain, and only the end of a block is a branch.
#include "scan.h"

#include <climits>

namespace raydl {
namespace {

constexpr unsigned kLast = 63;
constexpr int kSuspectZeros = 256;  // Fewer than a hole has in raydl/imaging/jpeg/structure.py.

// Each row of MCUs starts with a checkpoint, and a long one has a few more.
constexpr int kBytesACheckpoint = 512, kMostCheckpointsARow = 8;

// A block must end on its last coefficient, or with the symbol for that.
INLINE bool overran(unsigned position) {
  return position > kLast && position < Symbol::kEndOfBlock;
}

}  // namespace

bool ScanReader::open(const JpegFile& file, Index& index) {
  const Scan& scan = file.scans[0];
  scan_ = &scan;
  block_count_ = mcu_ = 0;
  has_stray_bytes_ = false;
  begin_interval(0);
  for (int n = 0; n < 2; ++n) {
    const HuffmanSpec &dc = scan.dc_tables[n], &ac = scan.ac_tables[n];
    if (dc.counts && !dc_tables_[n].build(dc, HuffmanTable::Use::kDc)) return false;
    if (ac.counts && !ac_tables_[n].build(ac, HuffmanTable::Use::kAc)) return false;
  }
  for (int number = 0; number < file.component_count; ++number) {
    const Component& own = file.components[number];
    const int dc = scan.dc_table_of[number], ac = scan.ac_table_of[number];
    if (!scan.dc_tables[dc].counts || !scan.ac_tables[ac].counts) return false;
    for (int n = 0; n < own.across * own.down; ++n) {
      blocks_[block_count_++] = {number,          n / own.across,  n % own.across, own.across,
                                 &dc_tables_[dc], &ac_tables_[ac], nullptr};
    }
  }

  const int bytes_a_row = int(scan.intervals.back() / scan.units_down);
  const int most = std::min(kMostCheckpointsARow, scan.units_across);
  checkpoints_a_row_ = std::clamp(bytes_a_row / kBytesACheckpoint, 1, most);
  index_ = &index;
  has_index_ = !index.empty();
  next_checkpoint_ = has_index_ ? INT_MAX : 0;
  if (!has_index_) return true;
  const auto lies_within = [&](const Checkpoint& each) {
    return each.position <= 8 * scan.intervals.back();
  };
  return index.size() == size_t(checkpoints_a_row_) * scan.units_down &&
         std::all_of(index.begin(), index.end(), lies_within);
}

// Goes over `count` MCUs of the current interval. If they are kept, `done` lie before them.
template <bool kKeep>
INLINE bool ScanReader::walk(int count, int done) {
  Bits bits = bits_;
  const size_t end = 8 * scan_->intervals[interval_ + 1];
  for (int mcu = done; mcu < done + count; ++mcu) {
    bool is_irregular = false;
    for (const Block* block = blocks_; block < blocks_ + block_count_; ++block) {
      const HuffmanTable& ac = *block->ac;
      const Symbol quick_dc = block->dc->quick(bits.word);
      bits.refill();
      const Symbol dc = block->dc->resolved(quick_dc, bits.word);
      int16_t& prediction = predictions_[block->component];
      prediction = int16_t(prediction + bits.take(dc));
      unsigned at = 0;

      if constexpr (kKeep) {
        int16_t* out = Coefficients::block(block->out, mcu * block->across + block->column);
        out[0] = prediction;
        const auto step = [&](Symbol quick) __attribute__((always_inline)) {
          const Symbol symbol = ac.resolved(quick, bits.word);
          at += symbol.advance();
          out[kPlaces[at]] = bits.take(symbol);
          return at < kLast;
        };
        while (step(ac.quick(bits.word))) {
          const Symbol quick = ac.quick(bits.word);
          bits.refill();
          if (!step(quick)) break;
        }
      } else {
        while (at < kLast) {
          Stride stride = ac.stride(bits.word);
          bits.refill();
          while (at + stride.advance() < kLast) {
            at += stride.advance(), bits.drop(stride.packed);
            stride = ac.stride(bits.word);
            bits.refill();
          }
          if (at + stride.advance() - Stride::kEndOfBlock < kLast) {
            bits.drop(stride.packed);
            break;
          }
          // A long code, or a block that may be full before the stride ends.
          const Symbol symbol = ac.look_up(bits.word);
          at += symbol.advance(), bits.drop(symbol.packed);
        }
      }
      is_irregular |= overran(at) | (dc.advance() != 0);
    }
    if (is_irregular || bits.position(scan_->data) > end) return false;
  }
  bits_ = bits, mcu_ += count;
  return true;
}

// Goes over the MCUs before `stop`, from one interval into the next.
template <bool kKeep>
INLINE bool ScanReader::walk_to(int stop) {
  const int first = mcu_, size = scan_->restart_interval;
  while (mcu_ < stop) {
    if (mcu_ == (interval_ + 1) * size) {
      end_interval();
      begin_interval(interval_ + 1);
    }
    if (mcu_ == next_checkpoint_) add_checkpoint();
    const int count = std::min({stop, (interval_ + 1) * size, next_checkpoint_}) - mcu_;
    if (!walk<kKeep>(count, mcu_ - first)) return false;
  }
  return true;
}

INLINE bool ScanReader::advance(Range mcus) {
  return walk_to<false>(mcus.start) && walk_to<true>(mcus.stop());
}

BMI2 bool ScanReader::advance_with_bmi2(Range mcus) { return advance(mcus); }

void ScanReader::begin_interval(int number) {
  interval_ = number;
  bits_ = Bits::at(scan_->data, 8 * scan_->intervals[number]);
  std::fill_n(predictions_, 3, 0);
}

void ScanReader::end_interval() {
  has_stray_bytes_ |= (bits_.position(scan_->data) + 7) / 8 != scan_->intervals[interval_ + 1];
}

int ScanReader::mcu_of_checkpoint(int number) const {
  const int row = number / checkpoints_a_row_, place = number % checkpoints_a_row_;
  return row * scan_->units_across + place * scan_->units_across / checkpoints_a_row_;
}

void ScanReader::add_checkpoint() {
  Checkpoint& here = index_->emplace_back();
  here.position = uint32_t(bits_.position(scan_->data));
  std::copy_n(predictions_, 3, here.predictions);
  next_checkpoint_ = mcu_of_checkpoint(int(index_->size()));
}

// Goes to the last checkpoint that is not past `mcu`, if that lies ahead.
void ScanReader::jump_towards(int mcu) {
  const int row = mcu / scan_->units_across, column = mcu % scan_->units_across;
  const int place = ((column + 1) * checkpoints_a_row_ - 1) / scan_->units_across;
  const int number = row * checkpoints_a_row_ + place;
  if (mcu_of_checkpoint(number) <= mcu_) return;
  const Checkpoint& there = (*index_)[number];
  mcu_ = mcu_of_checkpoint(number);
  interval_ = mcu_ / scan_->restart_interval;
  bits_ = Bits::at(scan_->data, there.position);
  std::copy_n(there.predictions, 3, predictions_);
}

bool ScanReader::read(Range mcus, const Coefficients& out) {
  for (Block* block = blocks_; block < blocks_ + block_count_; ++block) {
    block->out = out.row(block->component, block->row);
  }
  if (has_index_) jump_towards(mcus.start);
  return use_bmi2_ ? advance_with_bmi2(mcus) : advance(mcus);
}

bool ScanReader::finish() {
  if (has_index_) return true;
  const Range none_at_the_end = {scan_->units_down * scan_->units_across, 0};
  if (!(use_bmi2_ ? advance_with_bmi2(none_at_the_end) : advance(none_at_the_end))) return false;
  end_interval();
  // Stray bytes are harmless, unless they are left over because zeros have replaced some data.
  const uint8_t* end = scan_->data + scan_->intervals.back();
  return !has_stray_bytes_ || std::search_n(scan_->data, end, kSuspectZeros, 0) == end;
}

}  // namespace raydl
