#include <algorithm>
#include <cstring>

#include "primitives.h"

#ifdef __x86_64__
#include <immintrin.h>

// By function and not by file, so that no AVX2 gets into library code that other files share.
#define AVX2 [[gnu::target("avx2")]]
#define AVX2_INLINE [[gnu::target("avx2"), gnu::always_inline]] inline

namespace raydl {
namespace {

using Vector = __m256i;

AVX2_INLINE Vector load(const void* from) { return _mm256_loadu_si256((const Vector*)from); }
AVX2_INLINE __m128i load_half(const void* from) { return _mm_loadu_si128((const __m128i*)from); }
AVX2_INLINE Vector load_widened(const uint8_t* from) {
  return _mm256_cvtepu8_epi16(load_half(from));
}
AVX2_INLINE void store(void* to, Vector value) { _mm256_storeu_si256((Vector*)to, value); }
AVX2_INLINE void store_halves(void* low, void* high, Vector value) {
  _mm256_storeu2_m128i((__m128i*)high, (__m128i*)low, value);
}

// Each 32-bit lane holds two values. This gives first * a + second * b.
AVX2_INLINE Vector dot(Vector pairs, int a, int b) {
  return _mm256_madd_epi16(pairs, _mm256_set1_epi32(int(uint32_t(b) << 16 | uint16_t(a))));
}

// Three rounds of shuffling transpose 8 rows of 16-bit values, in each half of the vectors.
AVX2_INLINE void transpose_words(Vector (&rows)[8]) {
  for (int round = 0; round < 3; ++round) {
    Vector mixed[8];
    for (int n = 0; n < 4; ++n) {
      mixed[2 * n] = _mm256_unpacklo_epi16(rows[n], rows[n + 4]);
      mixed[2 * n + 1] = _mm256_unpackhi_epi16(rows[n], rows[n + 4]);
    }
    for (int n = 0; n < 8; ++n) rows[n] = mixed[n];
  }
}

// 16 by 16 bytes in each half. It goes by 8 columns, which is what fits the registers.
template <typename Load, typename Store>
AVX2_INLINE void transpose_bytes(Load row, Store column) {
  Vector left[8], right[8];
  for (int n = 0; n < 8; ++n) {
    const Vector upper = row(2 * n), lower = row(2 * n + 1);
    left[n] = _mm256_unpacklo_epi8(upper, lower), right[n] = _mm256_unpackhi_epi8(upper, lower);
  }
  transpose_words(left);
  for (int n = 0; n < 8; ++n) column(n, left[n]);
  transpose_words(right);
  for (int n = 0; n < 8; ++n) column(8 + n, right[n]);
}

// Here and below, the last vector overlaps the one before, so nothing past the end is touched.
AVX2 void transpose(const uint8_t* in, ptrdiff_t in_step, int rows, int columns, uint8_t* out,
                    ptrdiff_t out_step) {
  if (rows == kStrip && columns >= 16) {
    for (int start = 0; start < columns; start += 16) {
      const uint8_t* from = in + std::min(start, columns - 16);
      uint8_t* to = out + std::min(start, columns - 16) * out_step;
      transpose_bytes(
          [=](int n) __attribute__((target("avx2"))) {
            return _mm256_set_m128i(load_half(from + (n + 16) * in_step),
                                    load_half(from + n * in_step));
          },
          [=](int n, Vector line)
              __attribute__((target("avx2"))) { store(to + n * out_step, line); });
    }
  } else if (columns == kStrip && rows >= 16) {
    for (int start = 0; start < rows; start += 16) {
      const uint8_t* from = in + std::min(start, rows - 16) * in_step;
      uint8_t* to = out + std::min(start, rows - 16);
      transpose_bytes([=](int n)
                          __attribute__((target("avx2"))) { return load(from + n * in_step); },
                      [=](int n, Vector lines) __attribute__((target("avx2"))) {
                        store_halves(to + n * out_step, to + (n + 16) * out_step, lines);
                      });
    }
  } else {
    kPortable.transpose(in, in_step, rows, columns, out, out_step);
  }
}

// A `kCount` of 0 stands for any number of taps. The usual ones get unrolled loops.
template <int kCount>
AVX2 void weigh_taps(const Taps& taps, const uint8_t* in, ptrdiff_t in_step, int length,
                     uint8_t* __restrict out, ptrdiff_t out_step) {
  const int count = kCount ? kCount : taps.count, lines = taps.outputs();
  const Vector zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(1 << (taps.shift - 1));
  const Vector shift = _mm256_set1_epi32(taps.shift);
  const int16_t* weights = taps.weights.data();
  const int* first = taps.first.data();
  for (int line = 0; line < lines; ++line, weights += count, out += out_step) {
    const uint8_t* from = in + first[line] * in_step;
    for (int start = 0; start < length; start += 32) {
      const int at = std::min(start, length - 32);
      Vector sums[4] = {half, half, half, half};
      for (int tap = 0; tap < count; tap += 2) {
        int32_t both;
        std::memcpy(&both, weights + tap, sizeof both);
        const Vector a = load(from + tap * in_step + at), b = load(from + (tap + 1) * in_step + at);
        const Vector low = _mm256_unpacklo_epi8(a, b), high = _mm256_unpackhi_epi8(a, b);
        const Vector pairs[4] = {_mm256_unpacklo_epi8(low, zero), _mm256_unpackhi_epi8(low, zero),
                                 _mm256_unpacklo_epi8(high, zero),
                                 _mm256_unpackhi_epi8(high, zero)};
        for (int n = 0; n < 4; ++n) {
          sums[n] = _mm256_add_epi32(sums[n], _mm256_madd_epi16(pairs[n], _mm256_set1_epi32(both)));
        }
      }
      for (Vector& sum : sums) sum = _mm256_srav_epi32(sum, shift);
      store(out + at, _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]),
                                          _mm256_packs_epi32(sums[2], sums[3])));
    }
  }
}

void weigh(const Taps& taps, const uint8_t* in, ptrdiff_t in_step, int length, uint8_t* out,
           ptrdiff_t out_step) {
  const auto loop = length < 32       ? kPortable.weigh
                    : taps.count == 2 ? weigh_taps<2>
                    : taps.count == 4 ? weigh_taps<4>
                    : taps.count == 6 ? weigh_taps<6>
                                      : weigh_taps<0>;
  loop(taps, in, in_step, length, out, out_step);
}

AVX2_INLINE __m256 scaled(const uint8_t* in, const float* gain, const float* bias) {
  const Vector bytes = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)in));
  const __m256 product = _mm256_mul_ps(_mm256_cvtepi32_ps(bytes), _mm256_loadu_ps(gain));
  return _mm256_add_ps(product, _mm256_loadu_ps(bias));
}

AVX2 void scale(const uint8_t* in, const float* gain, const float* bias, int length, float* out) {
  if (length < 8) return kPortable.scale(in, gain, bias, length, out);
  for (int start = 0; start < length; start += 8) {
    const int at = std::min(start, length - 8);
    _mm256_storeu_ps(out + at, scaled(in + at, gain + at, bias + at));
  }
}

AVX2 void scale_to_memory(const uint8_t* in, const float* gain, const float* bias, int length,
                          float* out) {
  if (length % 8 || uintptr_t(out) % sizeof(Vector)) return scale(in, gain, bias, length, out);
  for (int at = 0; at < length; at += 8) {
    _mm256_stream_ps(out + at, scaled(in + at, gain + at, bias + at));
  }
}

// Half of the columns of a pass, from pairs of rows: 0 with 4, 2 with 6, 1 with 3 and 5 with 7.
template <int kShift>
AVX2_INLINE void dct_half(Vector r04, Vector r26, Vector r13, Vector r57, Vector (&out)[8]) {
  const Vector half = _mm256_set1_epi32(1 << (kShift - 1));
  for (int pair = 0; pair < 2; ++pair) {
    const Vector base =
        _mm256_add_epi32(dot(r04, dct::kUnit, pair ? -dct::kUnit : dct::kUnit), half);
    const Vector turn = dot(r26, dct::kEven[pair][0], dct::kEven[pair][1]);
    for (int side = 0; side < 2; ++side) {
      const int n = side ? 3 - pair : pair;
      const Vector even = side ? _mm256_sub_epi32(base, turn) : _mm256_add_epi32(base, turn);
      const Vector odd = _mm256_add_epi32(dot(r13, dct::kOdd[n][0], dct::kOdd[n][1]),
                                          dot(r57, dct::kOdd[n][2], dct::kOdd[n][3]));
      out[n] = _mm256_srai_epi32(_mm256_add_epi32(even, odd), kShift);
      out[7 - n] = _mm256_srai_epi32(_mm256_sub_epi32(even, odd), kShift);
    }
  }
}

template <int kShift>
AVX2_INLINE void dct_pass(Vector (&r)[8]) {
  Vector low[8], high[8];
  dct_half<kShift>(_mm256_unpacklo_epi16(r[0], r[4]), _mm256_unpacklo_epi16(r[2], r[6]),
                   _mm256_unpacklo_epi16(r[1], r[3]), _mm256_unpacklo_epi16(r[5], r[7]), low);
  dct_half<kShift>(_mm256_unpackhi_epi16(r[0], r[4]), _mm256_unpackhi_epi16(r[2], r[6]),
                   _mm256_unpackhi_epi16(r[1], r[3]), _mm256_unpackhi_epi16(r[5], r[7]), high);
  for (int n = 0; n < 8; ++n) r[n] = _mm256_packs_epi32(low[n], high[n]);
  transpose_words(r);
}

AVX2 bool inverse_dct(int16_t* blocks, int pairs, const int16_t* quantization, uint8_t* out,
                      ptrdiff_t out_step) {
  Vector magnitudes = _mm256_setzero_si256();
  for (int pair = 0; pair < pairs; ++pair, blocks += 128, out += 16) {
    Vector rows[8];
    for (int n = 0; n < 8; ++n) {
      const Vector steps = _mm256_broadcastsi128_si256(load_half(quantization + 8 * n));
      rows[n] = _mm256_mullo_epi16(load(blocks + 16 * n), steps);
      store(blocks + 16 * n, _mm256_setzero_si256());
    }
    dct_pass<dct::kFirstShift>(rows);
    for (Vector row : rows) magnitudes = _mm256_or_si256(magnitudes, _mm256_abs_epi16(row));
    dct_pass<dct::kSecondShift>(rows);
    for (int n = 0; n < 8; n += 2) {
      const Vector bytes = _mm256_permute4x64_epi64(_mm256_packs_epi16(rows[n], rows[n + 1]), 0xD8);
      store_halves(out + n * out_step, out + (n + 1) * out_step,
                   _mm256_xor_si256(bytes, _mm256_set1_epi8(-128)));
    }
  }
  return _mm256_testz_si256(magnitudes, _mm256_set1_epi16(-dct::kTooLarge));
}

template <int kShift>
AVX2_INLINE Vector negated_and_rounded(Vector sums) {
  return _mm256_srai_epi32(_mm256_sub_epi32(_mm256_set1_epi32(1 << (kShift - 1)), sums), kShift);
}

template <int kSide>
AVX2 bool reduced_dct(int16_t* blocks, int pairs, const int16_t* quantization, uint8_t* out,
                      ptrdiff_t out_step) {
  using Reduced = dct::Reduced<kSide>;
  constexpr int kFirstShift = dct::kFirstShift + Reduced::kExtraShift;
  constexpr int kSecondShift = dct::kSecondShift + Reduced::kExtraShift;
  const Vector zero = _mm256_setzero_si256();
  Vector magnitudes = zero;
  for (int pair = 0; pair < pairs; ++pair, blocks += 128, out += 2 * kSide) {
    Vector rows[8];
    for (int n = 0; n < 8; ++n) {
      const Vector steps = _mm256_broadcastsi128_si256(load_half(quantization + 8 * n));
      rows[n] = _mm256_mullo_epi16(load(blocks + 16 * n), steps);
      store(blocks + 16 * n, zero);
    }
    for (int y = 0; y < kSide; ++y) {
      const int16_t* factors = Reduced::kNegated[y];
      Vector low = zero, high = zero;
      for (int k = 0; k < 4; ++k) {
        const int a = factors[k], b = factors[k + 4];
        low = _mm256_add_epi32(low, dot(_mm256_unpacklo_epi16(rows[k], rows[k + 4]), a, b));
        high = _mm256_add_epi32(high, dot(_mm256_unpackhi_epi16(rows[k], rows[k + 4]), a, b));
      }
      const Vector row = _mm256_packs_epi32(negated_and_rounded<kFirstShift>(low),
                                            negated_and_rounded<kFirstShift>(high));
      magnitudes = _mm256_or_si256(magnitudes, _mm256_abs_epi16(row));

      Vector terms[4];  // With two samples, each is there twice.
      for (int x = 0; x < 4; ++x) {
        const __m128i across = load_half(Reduced::kNegated[x % kSide]);
        terms[x] = _mm256_madd_epi16(row, _mm256_broadcastsi128_si256(across));
      }
      const Vector sums = negated_and_rounded<kSecondShift>(_mm256_hadd_epi32(
          _mm256_hadd_epi32(terms[0], terms[1]), _mm256_hadd_epi32(terms[2], terms[3])));
      const __m128i left = _mm256_castsi256_si128(sums), right = _mm256_extracti128_si256(sums, 1);
      const __m128i words =
          _mm_packs_epi32(kSide == 2 ? _mm_unpacklo_epi64(left, right) : left, right);
      const __m128i bytes = _mm_xor_si128(_mm_packs_epi16(words, words), _mm_set1_epi8(-128));
      std::memcpy(out + y * out_step, &bytes, 2 * kSide);
    }
  }
  return _mm256_testz_si256(magnitudes, _mm256_set1_epi16(-dct::kTooLarge));
}

// 3 * a + b
AVX2_INLINE Vector blend(Vector a, Vector b) {
  return _mm256_add_epi16(_mm256_add_epi16(a, a), _mm256_add_epi16(a, b));
}

AVX2 void upsample(const uint8_t* near, const uint8_t* far, int length, int even_bias, int odd_bias,
                   uint8_t* out) {
  for (int at = 0; at < length; at += 16) {
    Vector sums[3];
    for (int n = 0; n < 3; ++n) {
      sums[n] = blend(load_widened(near + at + n - 1), load_widened(far + at + n - 1));
    }
    const Vector even = _mm256_add_epi16(blend(sums[1], sums[0]), _mm256_set1_epi16(even_bias));
    const Vector odd = _mm256_add_epi16(blend(sums[1], sums[2]), _mm256_set1_epi16(odd_bias));
    store(out + 2 * at, _mm256_or_si256(_mm256_srli_epi16(even, 4),
                                        _mm256_slli_epi16(_mm256_srli_epi16(odd, 4), 8)));
  }
}

// Each factor is split into whole units and a rest that fits 16 bits.
AVX2_INLINE void convert(Vector luma, Vector cb, Vector cr, Vector (&rgb)[3]) {
  constexpr int kOne = 1 << 16;
  const Vector centre = _mm256_set1_epi16(128), half = _mm256_set1_epi32(kOne / 2);
  cb = _mm256_sub_epi16(cb, centre), cr = _mm256_sub_epi16(cr, centre);
  Vector green[2] = {_mm256_unpacklo_epi16(cb, cr), _mm256_unpackhi_epi16(cb, cr)};
  for (Vector& part : green) {
    part = dot(part, ycc::kGreenOfCb, ycc::kGreenOfCr + kOne);
    part = _mm256_srai_epi32(_mm256_add_epi32(part, half), 16);
  }
  Vector red =
      _mm256_mulhi_epi16(_mm256_add_epi16(cr, cr), _mm256_set1_epi16(ycc::kRedOfCr - kOne));
  red = _mm256_srai_epi16(_mm256_add_epi16(red, _mm256_set1_epi16(1)), 1);
  const Vector blue = _mm256_mulhrs_epi16(cb, _mm256_set1_epi16(ycc::kBlueOfCb / 2 - kOne));
  rgb[0] = _mm256_add_epi16(_mm256_add_epi16(luma, cr), red);
  rgb[1] = _mm256_add_epi16(_mm256_sub_epi16(luma, cr), _mm256_packs_epi32(green[0], green[1]));
  rgb[2] = _mm256_add_epi16(_mm256_add_epi16(luma, cb), _mm256_add_epi16(cb, blue));
}

AVX2 void to_rgb(const uint8_t* luma, const uint8_t* cb, const uint8_t* cr, int length,
                 uint8_t* out, ptrdiff_t plane_step) {
  const Vector zero = _mm256_setzero_si256();
  for (int at = 0; at < length; at += 32) {
    const Vector y = load(luma + at), b = load(cb + at), r = load(cr + at);
    Vector low[3], high[3];
    convert(_mm256_unpacklo_epi8(y, zero), _mm256_unpacklo_epi8(b, zero),
            _mm256_unpacklo_epi8(r, zero), low);
    convert(_mm256_unpackhi_epi8(y, zero), _mm256_unpackhi_epi8(b, zero),
            _mm256_unpackhi_epi8(r, zero), high);
    for (int n = 0; n < 3; ++n) {
      store(out + n * plane_step + at, _mm256_packus_epi16(low[n], high[n]));
    }
  }
}

// The portable loop, which compilers turn into byte shuffles once they may use AVX2.
AVX2 void split(const uint8_t* __restrict in, int length, uint8_t* __restrict out,
                ptrdiff_t plane_step) {
  for (int n = 0; n < length; ++n) {
    for (int plane = 0; plane < 3; ++plane) out[plane * plane_step + n] = in[3 * n + plane];
  }
}

}  // namespace

const Primitives* avx2() {
  const bool has_all = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") &&
                       __builtin_cpu_supports("fma");
  static const Primitives primitives = {
      transpose,
      weigh,
      nullptr,
      scale,
      scale_to_memory,
      {kPortable.inverse_dcts[0], reduced_dct<2>, reduced_dct<4>, inverse_dct},
      upsample,
      to_rgb,
      split};
  return has_all ? &primitives : nullptr;
}

}  // namespace raydl

#else

const raydl::Primitives* raydl::avx2() { return nullptr; }

#endif
