#include "huffman.h"

#include <algorithm>
#include <numeric>

namespace raydl {

bool HuffmanTable::build(const HuffmanSpec& spec, Use use) {
  if (!spec.counts) return false;
  // Most cameras and programs use the standard's tables, so the last file often had the same.
  const int count = std::accumulate(spec.counts, spec.counts + 16, 0);
  if (is_built_ && use == use_ && std::equal(counts_, counts_ + 16, spec.counts) &&
      std::equal(all_symbols_, all_symbols_ + count, spec.symbols)) {
    return true;
  }
  is_built_ = false;
  use_ = use;
  std::copy_n(spec.counts, 16, counts_);
  std::copy_n(spec.symbols, count, all_symbols_);

  const uint8_t* symbols = all_symbols_;
  for (int length = 1, code = 0; length <= 16; ++length, code *= 2) {
    first_[length] = code, stop_[length] = code += spec.counts[length - 1];
    symbols_[length] = symbols, symbols += spec.counts[length - 1];
    if (code >= 1 << length) return false;
  }
  const auto is_no_size = [](int symbol) { return symbol > 15; };
  if (use == Use::kDc && std::any_of(spec.symbols, spec.symbols + count, is_no_size)) return false;

  // The bit after the code is the value's sign, which the look-up takes in as well.
  Symbol* next = quick_;
  for (int length = 1; length < kQuickBits; ++length) {
    for (int code = first_[length]; code < stop_[length]; ++code) {
      for (bool is_positive : {false, true}) {
        next =
            std::fill_n(next, 1 << (kQuickBits - length - 1), describe(length, code, is_positive));
      }
    }
  }
  std::fill(next, std::end(quick_), Symbol{0});
  if (use == Use::kAc) build_strides();
  is_built_ = true;
  return true;
}

Symbol HuffmanTable::slow(uint64_t word) const {
  for (int length = kQuickBits; length <= 16; ++length) {
    const int code = int(word >> (64 - length));
    if (code >= first_[length] && code < stop_[length]) {
      return describe(length, code, word << length >> 63);
    }
  }
  return Symbol::of(1, Symbol::kInvalid, 0);
}

// A symbol takes at most 27 bits in a DC table, 26 in an AC table, and 30 in a progressive one.
Symbol HuffmanTable::describe(int length, int code, bool is_positive) const {
  const int symbol = symbols_[length][code - first_[length]], zeros = symbol >> 4,
            size = symbol & 15;
  const bool is_dc = use_ == Use::kDc;
  if (use_ == Use::kProgressiveAc && !size && zeros < 15) {
    return Symbol::of(length + zeros, Symbol::kEndOfBlock, (1 << zeros) - (code << zeros));
  }
  if (size > (is_dc ? 11 : 10) || (!size && zeros % 15)) {
    return Symbol::of(length, Symbol::kInvalid, 0);
  }
  const int advance = is_dc ? 0 : symbol ? zeros + 1 : Symbol::kEndOfBlock;
  return Symbol::of(length + size, advance, (is_positive ? 0 : 1 - (1 << size)) - (code << size));
}

// What `width` bits say is their first symbol, and then what the bits after it say.
void HuffmanTable::build_strides() {
  strides_[1] = {0};
  for (int width = 1; width <= kStrideBits; ++width) {
    Stride* next = strides_ + (1 << width);
    const Stride unknown = Stride::of(0, width == kStrideBits ? 63 : 0);  // 63 ends the quick loop.
    for (int length = 1; length <= width; ++length) {
      for (int code = first_[length]; code < stop_[length]; ++code) {
        const Symbol symbol = describe(length, code, true);
        const int entries = 1 << (width - length), left = width - int(symbol.bits());
        if (symbol.advance() == Symbol::kInvalid) {
          next = std::fill_n(next, entries, unknown);
        } else if (symbol.advance() == Symbol::kEndOfBlock) {
          next = std::fill_n(next, entries, Stride::of(length, Stride::kEndOfBlock));
        } else if (const Stride own = Stride::of(symbol.bits(), symbol.advance()); left <= 0) {
          next = std::fill_n(next, entries, own);
        } else {
          for (int copy = 0; copy < entries >> left; ++copy) {
            next = std::transform(
                strides_ + (1 << left), strides_ + (2 << left), next,
                [=](Stride rest) { return Stride{uint16_t(own.packed + rest.packed)}; });
          }
        }
      }
    }
    std::fill(next, strides_ + (2 << width), unknown);
  }
}

}  // namespace raydl
