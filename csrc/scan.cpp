// Most of decoding is spent here, in one chain: look up a code, shift it out, look up the next.
// So everything else is kept off that chain, and only the end of a block is a branch.
#include "scan.h"

#include <algorithm>
#include <array>
#include <cstring>

#define INLINE [[gnu::always_inline]] inline

namespace raydl {
namespace {

constexpr unsigned kLast = 63;
constexpr int kSuspectZeros = 256;  // Fewer than a hole has in raydl/imaging/jpeg/scans.py.

// Where a coefficient lies in its pair. Past the last, it is the last again: the end of a block
// can then write its zero like any other value.
constexpr std::array<uint8_t, 256> kPlaces = [] {
  std::array<uint8_t, 256> places = {};
  for (unsigned n = 0; n < 256; ++n) {
    const int natural = kZigzag[std::min(n, kLast)];
    places[n] = uint8_t(natural / 8 * 16 + natural % 8);
  }
  return places;
}();

// A block must end on its last coefficient, or with the symbol for that.
INLINE bool overran(unsigned position) {
  return position > kLast && position < Symbol::kEndOfBlock;
}

INLINE Symbol resolved(Symbol quick, const HuffmanTable& table, uint64_t word) {
  return __builtin_expect(quick.packed, 1) ? quick : table.slow(word);
}

}  // namespace

// Afterwards all 64 bits are valid, of which 56 may be dropped: two symbols, and a look at a third.
INLINE void ScanReader::Bits::refill() {
  uint64_t bytes;
  std::memcpy(&bytes, next, sizeof bytes);
  word |= (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? __builtin_bswap64(bytes) : bytes) >> count;
  next += (63 - count) >> 3;
  count |= 56;
}

INLINE void ScanReader::Bits::drop(unsigned bits) { word <<= bits & 63, count -= bits & 63; }

INLINE int16_t ScanReader::Bits::take(Symbol symbol) {
  const uint64_t raw = word >> (-symbol.packed & 63);
  word <<= symbol.packed & 63, count -= symbol.bits();
  return int16_t(raw + symbol.offset());
}

bool ScanReader::open(const JpegFile& file, bool use_bmi2) {
  file_ = &file, use_bmi2_ = use_bmi2;
  block_count_ = mcu_ = 0;
  has_stray_bytes_ = false;
  begin_interval(0);
  for (int n = 0; n < 2; ++n) {
    if (file.dc_tables[n].counts && !dc_tables_[n].build(file.dc_tables[n], true)) return false;
    if (file.ac_tables[n].counts && !ac_tables_[n].build(file.ac_tables[n], false)) return false;
  }
  for (int number = 0; number < file.component_count; ++number) {
    const Component& own = file.components[number];
    for (int n = 0; n < own.across * own.down; ++n) {
      blocks_[block_count_++] = {number,
                                 n / own.across,
                                 n % own.across,
                                 own.across,
                                 &dc_tables_[own.dc_table],
                                 &ac_tables_[own.ac_table]};
    }
  }
  return true;
}

// Goes over `count` MCUs of the current interval. If they are kept, `done` lie before them.
template <bool kKeep>
INLINE bool ScanReader::walk(int count, Rows rows, int done) {
  Bits bits = bits_;
  const ptrdiff_t end = 8 * file_->intervals[interval_ + 1];
  for (int mcu = done; mcu < done + count; ++mcu) {
    bool is_irregular = false;
    for (const Block* block = blocks_; block < blocks_ + block_count_; ++block) {
      const HuffmanTable& ac = *block->ac;
      const Symbol quick_dc = block->dc->quick(bits.word);
      bits.refill();
      const Symbol dc = resolved(quick_dc, *block->dc, bits.word);
      int16_t& prediction = predictions_[block->component];
      prediction = int16_t(prediction + bits.take(dc));
      unsigned at = 0;

      if constexpr (kKeep) {
        const unsigned column = mcu * block->across + block->column;
        int16_t* out = rows[block->component][block->row] + column / 2 * kPairSize + column % 2 * 8;
        out[0] = prediction;
        const auto step = [&](Symbol quick) __attribute__((always_inline)) {
          const Symbol symbol = resolved(quick, ac, bits.word);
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
          const Symbol symbol = resolved(ac.quick(bits.word), ac, bits.word);
          at += symbol.advance(), bits.drop(symbol.packed);
        }
      }
      is_irregular |= overran(at) | (dc.advance() != 0);
    }
    if (is_irregular || 8 * (bits.next - file_->scan) - ptrdiff_t(bits.count) > end) return false;
  }
  bits_ = bits, mcu_ += count;
  return true;
}

// Goes over the MCUs before `stop`, from one interval into the next.
template <bool kKeep>
INLINE bool ScanReader::walk_to(int stop, Rows rows) {
  const int first = mcu_, size = file_->restart_interval;
  while (mcu_ < stop) {
    if (mcu_ == (interval_ + 1) * size) {
      end_interval();
      begin_interval(interval_ + 1);
    }
    const int count = std::min(stop, (interval_ + 1) * size) - mcu_;
    if (!walk<kKeep>(count, rows, mcu_ - first)) return false;
  }
  return true;
}

INLINE bool ScanReader::advance(Range mcus, Rows rows) {
  return walk_to<false>(mcus.start, rows) && walk_to<true>(mcus.stop(), rows);
}

void ScanReader::begin_interval(int number) {
  interval_ = number;
  bits_ = {0, file_->scan + file_->intervals[number], 0};
  bits_.refill();
  std::fill_n(predictions_, 3, 0);
}

void ScanReader::end_interval() {
  const uint8_t* unread = bits_.next - bits_.count / 8;
  has_stray_bytes_ |= unread != file_->scan + file_->intervals[interval_ + 1];
}

// The same code, in which a shift is one quick instruction.
#ifdef __x86_64__
[[gnu::target("bmi2")]]
#endif
bool ScanReader::advance_with_bmi2(Range mcus, Rows rows) {
  return advance(mcus, rows);
}

bool ScanReader::read(Range mcus, int16_t* const (&rows)[3][2]) {
  return use_bmi2_ ? advance_with_bmi2(mcus, rows) : advance(mcus, rows);
}

bool ScanReader::finish() {
  if (!read({file_->mcu_count(), 0}, {})) return false;
  end_interval();
  // Stray bytes are harmless, unless they are left over because zeros have replaced some data.
  const uint8_t* end = file_->scan + file_->intervals.back();
  return !has_stray_bytes_ || std::search_n(file_->scan, end, kSuspectZeros, 0) == end;
}

}  // namespace raydl
