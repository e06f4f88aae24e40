// The inner loops. Each exists in plain C++ and in AVX2, and both give the same bytes.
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

  // out[n] = in[n] * gain[n] + bias[n], rounded twice.
  void (*scale)(const uint8_t* in, const float* gain, const float* bias, int length, float* out);

  // Each pair of blocks is 8 rows of 16 coefficients, and is left as zeros. False on overflow.
  bool (*inverse_dct)(int16_t* blocks, int pairs, const int16_t* quantization, uint8_t* out,
                      ptrdiff_t out_step);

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

}  // namespace raydl
