// The inner loops. Each exists in plain C++ and in AVX2, some in AVX-512, and all give one result.
#pragma once

#include "taps.h"

namespace raydl {

// The JPEG loops work in whole vectors, so their rows need this many bytes to spare.
constexpr int kSpare = 32;
// The rows that are resized across at a time: one vector, once they are transposed.
constexpr int kStrip = 32;

// The inverse DCT of libjpeg's "islow" method, multiplied out, with 13 bits of fraction.
namespace dct {
constexpr int kUnit = 1 << 13, kFirstShift = 11, kSecondShift = 18;
constexpr int kEven[2][2] = {{10703, 4433}, {4433, -10704}};  // Of inputs 2 and 6.
constexpr int kOdd[4][4] = {{11363, 9633, 6437, 2260},        // Of inputs 1, 3, 5 and 7.
                            {9633, -2259, -11362, -6436},
                            {6437, -11362, 2261, 9633},
                            {2260, -6436, 9633, -11363}};
// No photo gets this far in the first pass. From here on, libjpeg-turbo's own sums overflow.
constexpr int kTooLarge = 1 << 14;

// libjpeg's transforms to 4 and to 2 samples, multiplied out. They are negated to fit 16 bits.
template <int kSide>
struct Reduced;
template <>
struct Reduced<4> {
  static constexpr int kExtraShift = 1;
  static constexpr int16_t kNegated[4][8] = {{-16384, -20995, -15137, -7373, 0, 4926, 6270, 4176},
                                             {-16384, -8697, 15137, 17799, 0, -11893, -6270, 1730},
                                             {-16384, 8697, 15137, -17799, 0, 11893, -6270, -1730},
                                             {-16384, 20995, -15137, 7373, 0, -4926, 6270, -4176}};
};
template <>
struct Reduced<2> {
  static constexpr int kExtraShift = 2;
  static constexpr int16_t kNegated[2][8] = {{-32768, -29692, 0, 10426, 0, -6967, 0, 5906},
                                             {-32768, 29692, 0, -10426, 0, 6967, 0, -5906}};
};
}  // namespace dct

// JFIF's conversion, with 16 bits of fraction.
namespace ycc {
constexpr int kRedOfCr = 91881, kGreenOfCb = -22554, kGreenOfCr = -46802, kBlueOfCb = 116130;
}

struct Primitives {
  // out[column * out_step + row] = in[row * in_step + column]
  void (*transpose)(const uint8_t* in, ptrdiff_t in_step, int rows, int columns, uint8_t* out,
                    ptrdiff_t out_step);

  // Each line of `out`, of `length` bytes, is a weighted sum of lines of `in`.
  void (*weigh)(const Taps& taps, const uint8_t* in, ptrdiff_t in_step, int length, uint8_t* out,
                ptrdiff_t out_step);

  // Resizes planar images across. It may be null, or return false for taps that it cannot do.
  bool (*weigh_across)(const Taps& taps, bool mirror, const Image<const uint8_t>& in,
                       const Image<uint8_t>& out);

  // out[n] = in[n] * gain[n] + bias[n], rounded twice.
  void (*scale)(const uint8_t* in, const float* gain, const float* bias, int length, float* out);
  // The same, but it may write past the cache, and so need not read `out` first. Other threads
  // see the result only after a fence.
  void (*scale_to_memory)(const uint8_t* in, const float* gain, const float* bias, int length,
                          float* out);

  // Each pair of blocks is 8 rows of 16 coefficients, and is left as zeros. False on overflow.
  using InverseDct = bool (*)(int16_t* blocks, int pairs, const int16_t* quantization, uint8_t* out,
                              ptrdiff_t out_step);
  InverseDct inverse_dcts[4];  // To 1, 2, 4 and 8 samples a side.
  InverseDct inverse_dct_to(int side) const { return inverse_dcts[__builtin_ctz(side)]; }

  // Doubles `length` samples of chroma. Both rows are read from index -1 to `length`.
  void (*upsample)(const uint8_t* near, const uint8_t* far, int length, int even_bias, int odd_bias,
                   uint8_t* out);

  void (*to_rgb)(const uint8_t* luma, const uint8_t* cb, const uint8_t* cr, int length,
                 uint8_t* out, ptrdiff_t plane_step);

  // From `length` pixels of three interleaved channels to three planes.
  void (*split)(const uint8_t* in, int length, uint8_t* out, ptrdiff_t plane_step);
};

extern const Primitives kPortable;

// Null if this processor lacks AVX2, BMI2 or FMA.
const Primitives* avx2();
// Null if it lacks those, or AVX-512 with VBMI and VNNI.
const Primitives* avx512();

}  // namespace raydl
