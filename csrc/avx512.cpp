// The loops that gain from AVX-512 with its byte permutes (VBMI) and its dot products (VNNI).
#include <algorithm>
#include <array>
#include <cstring>

#include "primitives.h"

#ifdef __x86_64__
// GCC 12 takes the undefined vectors in its own header for a mistake.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>

#define AVX512 [[gnu::target("avx512f,avx512bw,avx512vl,avx512vbmi,avx512vnni")]]
#define AVX512_INLINE AVX512 [[gnu::always_inline]] inline

namespace raydl {
namespace {

// A vector has four lanes of 16 bytes, within which most shuffles stay.
using Vector = __m512i;

AVX512_INLINE Vector load(const void* from) { return _mm512_loadu_si512(from); }
AVX512_INLINE Vector load_to_all_lanes(const void* from) {
  return _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)from));
}
AVX512_INLINE void store_lanes(uint8_t* to, ptrdiff_t step, Vector lanes) {
  _mm_storeu_si128((__m128i*)to, _mm512_castsi512_si128(lanes));
  _mm_storeu_si128((__m128i*)(to + step), _mm512_extracti32x4_epi32(lanes, 1));
  _mm_storeu_si128((__m128i*)(to + 2 * step), _mm512_extracti32x4_epi32(lanes, 2));
  _mm_storeu_si128((__m128i*)(to + 3 * step), _mm512_extracti32x4_epi32(lanes, 3));
}
inline __mmask64 first_bytes(int count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }

AVX512_INLINE Vector to_bytes(const Vector (&sums)[4], Vector shift) {
  Vector whole[4];
  for (int n = 0; n < 4; ++n) whole[n] = _mm512_srav_epi32(sums[n], shift);
  return _mm512_packus_epi16(_mm512_packs_epi32(whole[0], whole[1]),
                             _mm512_packs_epi32(whole[2], whole[3]));
}

// A `kCount` of 0 stands for any number of taps. The usual ones get unrolled loops.
template <int kCount>
AVX512 void weigh_taps(const Taps& taps, const uint8_t* in, ptrdiff_t in_step, int length,
                       uint8_t* __restrict out, ptrdiff_t out_step) {
  const int count = kCount ? kCount : taps.count, lines = taps.outputs();
  const Vector zero = _mm512_setzero_si512(), half = _mm512_set1_epi32(1 << (taps.shift - 1));
  const Vector shift = _mm512_set1_epi32(taps.shift);
  const int16_t* weights = taps.weights.data();
  for (int line = 0; line < lines; ++line, weights += count, out += out_step) {
    const uint8_t* from = in + taps.first[line] * in_step;
    for (int start = 0; start < length; start += 64) {
      const int at = std::min(start, length - 64);  // The last vector overlaps the one before.
      Vector sums[4] = {half, half, half, half};
      for (int tap = 0; tap < count; tap += 2) {
        int32_t both;
        std::memcpy(&both, weights + tap, sizeof both);
        const Vector a = load(from + tap * in_step + at), b = load(from + (tap + 1) * in_step + at);
        const Vector low = _mm512_unpacklo_epi8(a, b), high = _mm512_unpackhi_epi8(a, b);
        const Vector pairs[4] = {_mm512_unpacklo_epi8(low, zero), _mm512_unpackhi_epi8(low, zero),
                                 _mm512_unpacklo_epi8(high, zero),
                                 _mm512_unpackhi_epi8(high, zero)};
        for (int n = 0; n < 4; ++n) {
          sums[n] = _mm512_dpwssd_epi32(sums[n], pairs[n], _mm512_set1_epi32(both));
        }
      }
      _mm512_storeu_si512(out + at, to_bytes(sums, shift));
    }
  }
}

void weigh(const Taps& taps, const uint8_t* in, ptrdiff_t in_step, int length, uint8_t* out,
           ptrdiff_t out_step) {
  const auto loop = length < 64       ? avx2()->weigh
                    : taps.count == 2 ? weigh_taps<2>
                    : taps.count == 4 ? weigh_taps<4>
                    : taps.count == 6 ? weigh_taps<6>
                                      : weigh_taps<0>;
  loop(taps, in, in_step, length, out, out_step);
}

// Sixteen neighbouring outputs of a resize across, whose inputs all fit one vector.
struct Group {
  static constexpr int kSize = 16, kMostTaps = 10;

  int32_t places[kSize];  // Of each output's first two inputs in that vector, as 16 bits each.
  int32_t weights[kMostTaps / 2][kSize];
  int first_input, first_output;
  __mmask64 inputs;  // Those that lie within the row.
};

bool make_groups(const Taps& taps, bool mirror, std::vector<Group>& groups) {
  const int outputs = taps.outputs();
  if (outputs < Group::kSize || taps.count > Group::kMostTaps) return false;
  for (int start = 0; start < outputs; start += Group::kSize) {
    const int first = std::min(start, outputs - Group::kSize);
    Group& group = groups.emplace_back();
    group.first_input = taps.first[first];
    group.first_output = mirror ? outputs - Group::kSize - first : first;
    group.inputs = first_bytes(taps.inputs.length - group.first_input);
    for (int n = 0; n < Group::kSize; ++n) {
      const int output = first + (mirror ? Group::kSize - 1 - n : n);
      const int place = taps.first[output] - group.first_input;
      if (place < 0 || place + taps.count > 64) return false;
      group.places[n] = place | (place + 1) << 16;
      for (int tap = 0; tap < taps.count; tap += 2) {
        std::memcpy(&group.weights[tap / 2][n], &taps.weights[size_t(output) * taps.count + tap],
                    4);
      }
    }
  }
  return true;
}

// Four rows at a time, which share the loading of the weights and fill one vector of results.
template <int kCount>
AVX512 void weigh_groups(const Taps& taps, const std::vector<Group>& groups,
                         const Image<const uint8_t>& in, const Image<uint8_t>& out) {
  constexpr __mmask64 kLowBytes = 0x5555555555555555;
  const int count = kCount ? kCount : taps.count;
  const Vector half = _mm512_set1_epi32(1 << (taps.shift - 1));
  const Vector shift = _mm512_set1_epi32(taps.shift);
  const Vector by_row = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  const ptrdiff_t in_step = in.row_step, out_step = out.row_step;
  for (int start = 0; start < in.height; start += 4) {
    for (int channel = 0; channel < in.channels; ++channel) {
      const uint8_t* from = in.at(std::min(start, in.height - 4), 0, channel);
      uint8_t* to = out.at(std::min(start, in.height - 4), 0, channel);
      for (const Group& group : groups) {
        Vector rows[4], sums[4] = {half, half, half, half};
        for (int n = 0; n < 4; ++n) {
          rows[n] = _mm512_maskz_loadu_epi8(group.inputs, from + n * in_step + group.first_input);
        }
        Vector places = load(group.places);
        for (int tap = 0; tap < count; tap += 2) {
          const Vector weights = load(group.weights[tap / 2]);
          for (int n = 0; n < 4; ++n) {
            const Vector pairs = _mm512_maskz_permutexvar_epi8(kLowBytes, places, rows[n]);
            sums[n] = _mm512_dpwssd_epi32(sums[n], pairs, weights);
          }
          places = _mm512_add_epi16(places, _mm512_set1_epi16(2));
        }
        store_lanes(to + group.first_output, out_step,
                    _mm512_permutexvar_epi32(by_row, to_bytes(sums, shift)));
      }
    }
  }
}

bool weigh_across(const Taps& taps, bool mirror, const Image<const uint8_t>& in,
                  const Image<uint8_t>& out) {
  std::vector<Group> groups;
  groups.reserve(ceil_div(taps.outputs(), Group::kSize));
  if (in.height < 4 || !make_groups(taps, mirror, groups)) return false;
  const auto loop = taps.count == 2   ? weigh_groups<2>
                    : taps.count == 4 ? weigh_groups<4>
                                      : weigh_groups<0>;
  loop(taps, groups, in, out);
  return true;
}

// The inverse DCT is two products with a matrix. Outputs n and 7 - n differ only in the sign of
// what the odd inputs add, so four are computed. Inputs k and k + 4 go through one dot product.
constexpr int dct_factor(int output, int input) {
  if (input % 2) return dct::kOdd[output][input / 2];
  const bool is_inner = output == 1 || output == 2;
  if (input % 4 == 0) return input && is_inner ? -dct::kUnit : dct::kUnit;
  return (output < 2 ? 1 : -1) * dct::kEven[is_inner][input / 4];
}

// Going down, each lane makes one of the four outputs. Going across, each lane makes all four.
using DctFactors = std::array<std::array<int16_t, 32>, 4>;
constexpr DctFactors dct_factors(bool is_down) {
  DctFactors factors = {};
  for (int k = 0; k < 4; ++k) {
    for (int n = 0; n < 32; ++n) {
      factors[k][n] = int16_t(dct_factor(is_down ? n / 8 : n / 2 % 4, k + n % 2 * 4));
    }
  }
  return factors;
}
constexpr DctFactors kDown = dct_factors(true), kAcross = dct_factors(false);

struct Halves {
  Vector first, last;  // Outputs 0 to 3, and 7 to 4.
};

template <int kShift>
AVX512_INLINE Halves dct_pass(const Vector (&pairs)[4], const DctFactors& factors, int offset) {
  Vector even = _mm512_set1_epi32((offset << kShift) + (1 << (kShift - 1)));
  even = _mm512_dpwssd_epi32(even, pairs[0], load(&factors[0]));
  even = _mm512_dpwssd_epi32(even, pairs[2], load(&factors[2]));
  Vector odd = _mm512_madd_epi16(pairs[1], load(&factors[1]));
  odd = _mm512_dpwssd_epi32(odd, pairs[3], load(&factors[3]));
  return {_mm512_srai_epi32(_mm512_add_epi32(even, odd), kShift),
          _mm512_srai_epi32(_mm512_sub_epi32(even, odd), kShift)};
}

// Each lane is a row. It comes out in the order 0, 1, 2, 3, 7, 6, 5, 4.
AVX512_INLINE Vector dct_across(Vector rows) {
  Vector pairs[4];
  for (int k = 0; k < 4; ++k) {
    pairs[k] = _mm512_shuffle_epi8(rows, _mm512_set1_epi32(0x09080100 + k * 0x02020202));
  }
  const Halves out = dct_pass<dct::kSecondShift>(pairs, kAcross, 128);
  return _mm512_packs_epi32(out.first, out.last);
}

AVX512 bool inverse_dct(int16_t* blocks, int pairs, const int16_t* quantization, uint8_t* out,
                        ptrdiff_t out_step) {
  Vector steps[4];  // A lane for each block, in each of two rows.
  for (int n = 0; n < 4; ++n) {
    const __m256i two_rows = _mm256_loadu_si256((const __m256i*)(quantization + 16 * n));
    steps[n] = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 1, 0, 1, 2, 3, 2, 3),
                                        _mm512_castsi256_si512(two_rows));
  }
  // First every row is scaled and interleaved with the fourth below it, in place. A lane can then
  // be spread over a vector as it is loaded, which costs no shuffle.
  for (int16_t* pair = blocks; pair < blocks + 128 * pairs; pair += 128) {
    for (int n = 0; n < 2; ++n) {
      const Vector upper = _mm512_mullo_epi16(load(pair + 32 * n), steps[n]);
      const Vector lower = _mm512_mullo_epi16(load(pair + 32 * n + 64), steps[n + 2]);
      _mm512_storeu_si512(pair + 32 * n, _mm512_unpacklo_epi16(upper, lower));
      _mm512_storeu_si512(pair + 32 * n + 64, _mm512_unpackhi_epi16(upper, lower));
    }
  }

  const Vector in_order = _mm512_set4_epi32(0x0C0D0E0F, 0x0B0A0908, 0x04050607, 0x03020100);
  Vector magnitudes = _mm512_setzero_si512();
  for (int pair = 0; pair < pairs; ++pair, blocks += 128, out += 16) {
    Halves pixels[2];
    for (int block = 0; block < 2; ++block) {
      Halves sides[2];
      for (int side = 0; side < 2; ++side) {
        Vector rows[4];
        for (int k = 0; k < 4; ++k) {
          rows[k] = load_to_all_lanes(blocks + 64 * side + 16 * k + 8 * block);
        }
        sides[side] = dct_pass<dct::kFirstShift>(rows, kDown, 0);
      }
      const Vector upper = _mm512_packs_epi32(sides[0].first, sides[1].first);
      const Vector lower = _mm512_packs_epi32(sides[0].last, sides[1].last);
      magnitudes |= _mm512_abs_epi16(upper) | _mm512_abs_epi16(lower);
      pixels[block] = {dct_across(upper), dct_across(lower)};
    }
    for (int n = 0; n < 4; ++n) _mm512_storeu_si512(blocks + 32 * n, _mm512_setzero_si512());
    const Vector upper = _mm512_packus_epi16(pixels[0].first, pixels[1].first);
    const Vector lower = _mm512_packus_epi16(pixels[0].last, pixels[1].last);
    store_lanes(out, out_step, _mm512_shuffle_epi8(upper, in_order));
    store_lanes(out + 7 * out_step, -out_step, _mm512_shuffle_epi8(lower, in_order));
  }
  return !_mm512_test_epi16_mask(magnitudes, _mm512_set1_epi16(-dct::kTooLarge));
}

}  // namespace

const Primitives* avx512() {
  const bool has_all = avx2() && __builtin_cpu_supports("avx512bw") &&
                       __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vbmi") &&
                       __builtin_cpu_supports("avx512vnni");
  if (!has_all) return nullptr;
  static const Primitives primitives = [] {
    Primitives own = *avx2();
    own.weigh = weigh;
    own.weigh_across = weigh_across;
    own.inverse_dcts[3] = inverse_dct;
    return own;
  }();
  return &primitives;
}

}  // namespace raydl

#else

const raydl::Primitives* raydl::avx512() { return nullptr; }

#endif
