// Huffman tables in the form that decodes fastest.
#pragma once

#include "jpeg_file.h"

namespace raydl {

// All that a code says, in one word.
struct Symbol {
  static constexpr int kInvalid = 64, kEndOfBlock = 128;  // As advances.

  uint32_t packed;

  static Symbol of(int bits, int advance, int offset) {
    return {uint32_t(bits) | uint32_t(advance) << 8 | uint32_t(offset) << 16};
  }
  unsigned bits() const { return packed & 0xFF; }  // Of the code and the value that follows it.
  unsigned advance() const { return packed >> 8 & 0xFF; }  // In the zigzag order.
  unsigned offset() const { return packed >> 16; }  // Added to those bits, it gives the value.
};

// Several symbols that are passed over at once: their bits, and their advance.
struct Stride {
  static constexpr unsigned kEndOfBlock = 512;

  uint16_t packed;

  static Stride of(int bits, int advance) { return {uint16_t(bits | advance << 6)}; }
  unsigned bits() const { return packed & 63; }
  unsigned advance() const { return packed >> 6; }
};

class HuffmanTable {
 public:
  // In a progressive scan, the end of a block has a value: the number of blocks that it ends.
  enum class Use { kDc, kAc, kProgressiveAc };

  // False if the table is missing, or libjpeg might refuse it.
  bool build(const HuffmanSpec& spec, Use use);

  // These look at the top bits of `word`. The quick answer for a long code is zero.
  Symbol quick(uint64_t word) const { return quick_[word >> (64 - kQuickBits)]; }
  [[gnu::cold, gnu::pure]] Symbol slow(uint64_t word) const;
  Symbol resolved(Symbol quick, uint64_t word) const {
    return __builtin_expect(quick.packed, 1) ? quick : slow(word);
  }
  Symbol look_up(uint64_t word) const { return resolved(quick(word), word); }
  Stride stride(uint64_t word) const { return strides_[kStrides + (word >> (64 - kStrideBits))]; }

 private:
  static constexpr int kQuickBits = 11, kStrideBits = 11, kStrides = 1 << kStrideBits;

  Symbol describe(int length, int code, bool is_positive) const;
  void build_strides();

  Symbol quick_[1 << kQuickBits];
  Stride strides_[2 * kStrides];  // The table for `n` bits starts at 2 to the `n`.
  int first_[17], stop_[17];      // The codes of each length.
  const uint8_t* symbols_[17];
  Use use_;
  bool is_built_ = false;
  uint8_t counts_[16], all_symbols_[256];  // What it was built from.
};

}  // namespace raydl
