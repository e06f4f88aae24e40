// Reads a JPEG's coded data, and marks places from which reading can start again.
#pragma once

#include <cstring>

#include "huffman.h"

#define INLINE [[gnu::always_inline]] inline

// For a second copy of a loop, in which a shift or a count of bits is one quick instruction.
#ifdef __x86_64__
#define BMI2 [[gnu::target("bmi,bmi2,popcnt")]]
#else
#define BMI2
#endif

namespace raydl {

struct Bits {
  uint64_t word;  // The next bit is at the top.
  const uint8_t* next;
  unsigned count;

  INLINE static Bits at(const uint8_t* data, size_t position) {
    Bits bits = {0, data + position / 8, 0};
    bits.refill();
    bits.drop(position % 8);
    return bits;
  }
  INLINE size_t position(const uint8_t* data) const { return 8 * size_t(next - data) - count; }

  // Afterwards all 64 bits are valid, and 56 may be dropped: two symbols, and a look at a third.
  INLINE void refill() {
    uint64_t bytes;
    std::memcpy(&bytes, next, sizeof bytes);
    word |= (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? __builtin_bswap64(bytes) : bytes) >> count;
    next += (63 - count) >> 3;
    count |= 56;
  }
  INLINE void drop(unsigned bits) { word <<= bits & 63, count -= bits & 63; }

  INLINE int16_t take(Symbol symbol) {
    const uint64_t raw = word >> (-symbol.packed & 63);
    word <<= symbol.packed & 63, count -= symbol.bits();
    return int16_t(raw + symbol.offset());
  }
  INLINE uint64_t take_plain(unsigned bits) {
    const uint64_t raw = word >> 1 >> (63 - bits);
    drop(bits);
    return raw;
  }
};

// All that a reader must know to start in the middle of a scan.
struct Checkpoint {
  uint32_t position;       // In bits.
  int16_t predictions[3];  // The last DC value of each component.
  uint16_t empty_blocks;   // What is left of a progressive scan's run of them.
};

// A reader that is given an empty index passes over the whole file to find damage, and fills the
// index on the way. With a full one it reads only what is wanted. A wrong one is never unsafe.
using Index = std::vector<Checkpoint>;

}  // namespace raydl
