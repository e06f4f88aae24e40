// The procedures are those of the JPEG standard's annex G.
#include "progressive.h"

#include <cstdlib>

namespace raydl {
namespace {

// Clears the lowest `count` bits that are set. The usual counts take no branch.
INLINE uint64_t without_lowest(uint64_t set, unsigned count) {
  for (unsigned n = 0; n < 3; ++n) set &= set - (n < count);
  for (unsigned n = 3; n < count; ++n) set &= set - 1;
  return set;
}

// Shifts one more bit into `taken` for each of `places`.
INLINE void take_corrections(Bits& bits, uint64_t places, uint64_t& taken) {
  constexpr unsigned kLeftAfterASymbol = 24;
  unsigned count = __builtin_popcountll(places);
  for (; count > kLeftAfterASymbol; count -= kLeftAfterASymbol) {
    taken = taken << kLeftAfterASymbol | bits.take_plain(kLeftAfterASymbol);
    bits.refill();
  }
  taken = taken << count | bits.take_plain(count);
}

}  // namespace

bool ProgressiveReader::read(const JpegFile& file, Range down, Range across,
                             const Coefficients& out, Index& index) {
  file_ = &file, out_ = &out;
  down_ = down, across_ = across;
  const bool has_index = !index.empty();
  if (has_index && index.size() != file.scans.size() * file.mcus_down()) return false;

  const size_t mcus = file.mcu_count();
  const size_t luma_blocks = mcus * file.components[0].across * file.components[0].down;
  const size_t blocks = luma_blocks + mcus * (file.component_count - 1);
  nonzero_[0] = memory_.reserve(blocks);
  std::fill_n(nonzero_[0], blocks, 0);
  for (int n = 1; n < file.component_count; ++n) {
    nonzero_[n] = nonzero_[0] + luma_blocks + mcus * (n - 1);
  }

  for (size_t number = 0; number < file.scans.size(); ++number) {
    scan_ = &file.scans[number];
    if (!build_tables() || !read_scan(index, number * file.mcus_down(), has_index)) return false;
  }
  return true;
}

bool ProgressiveReader::build_tables() {
  const Scan& scan = *scan_;
  if (scan.band.start > 0) {
    const HuffmanSpec& spec = scan.ac_tables[scan.ac_table_of[scan.components.start]];
    return ac_table_.build(spec, HuffmanTable::Use::kProgressiveAc);
  }
  if (scan.is_refinement) return true;
  for (int n = scan.components.start; n < scan.components.stop(); ++n) {
    const int table = scan.dc_table_of[n];
    if (!dc_tables_[table].build(scan.dc_tables[table], HuffmanTable::Use::kDc)) return false;
  }
  return true;
}

// There is a checkpoint for each row of MCUs.
bool ProgressiveReader::read_scan(Index& index, size_t first_checkpoint, bool has_index) {
  const Scan& scan = *scan_;
  const Range mcu_rows = has_index ? down_ : Range{0, file_->mcus_down()};
  const Checkpoint start = has_index ? index[first_checkpoint + down_.start] : Checkpoint{};
  if (start.position > 8 * scan.intervals.back()) return false;
  cursor_ = {Bits::at(scan.data, start.position), {}, start.empty_blocks};
  std::copy_n(start.predictions, 3, cursor_.predictions);

  const bool is_interleaved = scan.components.length > 1;
  const int rows_an_mcu = is_interleaved ? 1 : file_->components[scan.components.start].down;
  for (int mcu_row = mcu_rows.start; mcu_row < mcu_rows.stop(); ++mcu_row) {
    if (!has_index) {
      Checkpoint& here = index.emplace_back();
      here.position = uint32_t(cursor_.bits.position(scan.data));
      here.empty_blocks = uint16_t(cursor_.empty_blocks);
      std::copy_n(cursor_.predictions, 3, here.predictions);
    }
    const int stop = std::min((mcu_row + 1) * rows_an_mcu, scan.units_down);
    for (int row = mcu_row * rows_an_mcu; row < stop; ++row) {
      if (!read_row(row)) return false;
    }
  }
  return has_index || is_at_end_of(int(scan.intervals.size()) - 2);
}

bool ProgressiveReader::is_at_end_of(int interval) const {
  const size_t bytes_read = (cursor_.bits.position(scan_->data) + 7) / 8;
  return bytes_read == scan_->intervals[interval + 1] && !cursor_.empty_blocks;
}

INLINE int16_t* ProgressiveReader::kept_block(int component, int row, int column) {
  const Component& own = file_->components[component];
  const unsigned kept_row = row - own.down * down_.start;
  const unsigned kept_column = column - own.across * across_.start;
  const bool is_kept = kept_row < unsigned(own.down * down_.length) &&
                       kept_column < unsigned(own.across * across_.length);
  return is_kept ? Coefficients::block(out_->row(component, kept_row), kept_column) : discarded_;
}

INLINE bool ProgressiveReader::first_dc(Cursor& cursor, int component, int16_t* out) const {
  const Symbol symbol = dc_tables_[scan_->dc_table_of[component]].look_up(cursor.bits.word);
  const int value = cursor.predictions[component] += cursor.bits.take(symbol);
  out[0] = int16_t(value * (1 << scan_->low_bit));
  return !symbol.advance() && value == int16_t(value);
}

INLINE bool ProgressiveReader::first_ac(Cursor& cursor, uint64_t& nonzero, int16_t* out) const {
  if (cursor.empty_blocks) {
    --cursor.empty_blocks;
    return true;
  }
  const unsigned last = scan_->band.stop() - 1;
  const int unit = 1 << scan_->low_bit;
  for (unsigned at = scan_->band.start - 1; at < last;) {
    const Symbol symbol = ac_table_.look_up(cursor.bits.word);
    cursor.bits.refill();
    const int value = cursor.bits.take(symbol);
    at += symbol.advance();
    if (at > last) {
      cursor.empty_blocks = value - 1;
      return symbol.advance() == Symbol::kEndOfBlock;
    }
    out[kPlaces[at]] = int16_t(value * unit);
    nonzero |= uint64_t(value != 0) << at;
  }
  return true;
}

// A symbol skips zeros and places a new coefficient. Each older one on the way gets another bit.
INLINE bool ProgressiveReader::further_ac(Cursor& cursor, uint64_t& nonzero, int16_t* out) const {
  const uint64_t band = ~uint64_t(0) >> (64 - scan_->band.length) << scan_->band.start;
  const uint64_t older = nonzero & band;
  const int unit = 1 << scan_->low_bit;
  uint64_t ahead = band;
  uint64_t corrections = 0;
  while (ahead && !cursor.empty_blocks) {
    const Symbol symbol = ac_table_.look_up(cursor.bits.word);
    cursor.bits.refill();
    const int value = cursor.bits.take(symbol);
    if (symbol.advance() == Symbol::kEndOfBlock) {
      cursor.empty_blocks = value;
      break;
    }
    const uint64_t zeros = without_lowest(ahead & ~older, symbol.advance() - 1);
    if (!zeros || std::abs(value) > 1) return false;  // An invalid symbol leaves no zeros.
    const uint64_t passed = zeros ^ (zeros - 1);
    take_corrections(cursor.bits, older & ahead & passed, corrections);
    ahead &= ~passed;
    const int at = __builtin_ctzll(zeros);
    out[kPlaces[at]] = int16_t(value * unit);
    nonzero |= uint64_t(value != 0) << at;
  }
  if (cursor.empty_blocks) {
    take_corrections(cursor.bits, older & ahead, corrections);
    --cursor.empty_blocks;
  }
  if (out == discarded_ || !older) return true;

  corrections <<= 64 - __builtin_popcountll(older);
  for (uint64_t left = older; left; left &= left - 1, corrections <<= 1) {
    int16_t& value = out[kPlaces[__builtin_ctzll(left)]];
    value = int16_t(value + int(corrections >> 63) * (value < 0 ? -unit : unit));
  }
  return true;
}

// Goes over units of one row and one interval. A unit is an MCU, or a lone component's block.
template <ProgressiveReader::Kind kKind>
INLINE bool ProgressiveReader::read_run(int row, Range columns) {
  const Scan& scan = *scan_;
  const size_t end = 8 * scan.intervals.back();
  Cursor cursor = cursor_;
  for (int column = columns.start; column < columns.stop(); ++column) {
    if constexpr (kKind == Kind::kFirstAc || kKind == Kind::kFurtherAc) {
      const int component = scan.components.start;
      uint64_t& nonzero = nonzero_[component][size_t(row) * scan.units_across + column];
      int16_t* out = kept_block(component, row, column);
      cursor.bits.refill();
      const bool is_regular = kKind == Kind::kFirstAc ? first_ac(cursor, nonzero, out)
                                                      : further_ac(cursor, nonzero, out);
      if (!is_regular) return false;
    } else {
      for (int component = scan.components.start; component < scan.components.stop(); ++component) {
        const int down = scan.components.length > 1 ? file_->components[component].down : 1;
        const int across = scan.components.length > 1 ? file_->components[component].across : 1;
        for (int y = row * down; y < (row + 1) * down; ++y) {
          for (int x = column * across; x < (column + 1) * across; ++x) {
            int16_t* out = kept_block(component, y, x);
            cursor.bits.refill();
            if (kKind == Kind::kFurtherDc) {
              out[0] |= int16_t(cursor.bits.take_plain(1) << scan.low_bit);
            } else if (!first_dc(cursor, component, out)) {
              return false;
            }
          }
        }
      }
    }
    if (cursor.bits.position(scan.data) > end) return false;
  }
  cursor_ = cursor;
  return true;
}

INLINE bool ProgressiveReader::read_any_run(int row, Range columns) {
  if (scan_->band.start == 0) {
    return scan_->is_refinement ? read_run<Kind::kFurtherDc>(row, columns)
                                : read_run<Kind::kFirstDc>(row, columns);
  }
  return scan_->is_refinement ? read_run<Kind::kFurtherAc>(row, columns)
                              : read_run<Kind::kFirstAc>(row, columns);
}

BMI2 bool ProgressiveReader::read_any_run_with_bmi2(int row, Range columns) {
  return read_any_run(row, columns);
}

bool ProgressiveReader::read_row(int row) {
  const Scan& scan = *scan_;
  for (int column = 0; column < scan.units_across;) {
    const int unit = row * scan.units_across + column;
    const int interval = unit / scan.restart_interval;
    const int done = unit % scan.restart_interval;
    if (interval && !done) {
      if (!is_at_end_of(interval - 1)) return false;
      cursor_ = {Bits::at(scan.data, 8 * scan.intervals[interval]), {}, 0};
    }
    const Range run = {column, std::min(scan.restart_interval - done, scan.units_across - column)};
    if (!(use_bmi2_ ? read_any_run_with_bmi2(row, run) : read_any_run(row, run))) return false;
    column = run.stop();
  }
  return true;
}

}  // namespace raydl
