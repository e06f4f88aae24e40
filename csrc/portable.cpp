#include <algorithm>
#include <cstdlib>

#include "primitives.h"

namespace raydl {
namespace {

uint8_t saturate(int value) { return uint8_t(std::clamp(value, 0, 255)); }

void transpose(const uint8_t* in, ptrdiff_t in_step, int rows, int columns, uint8_t* out,
               ptrdiff_t out_step) {
  for (int column = 0; column < columns; ++column) {
    for (int row = 0; row < rows; ++row) out[column * out_step + row] = in[row * in_step + column];
  }
}

void weigh(const Taps& taps, const uint8_t* in, ptrdiff_t in_step, int length, uint8_t* out,
           ptrdiff_t out_step) {
  constexpr int kAtOnce = 256;
  const int shift = taps.shift;
  for (int line = 0; line < taps.outputs(); ++line) {
    for (int start = 0; start < length; start += kAtOnce) {
      const int count = std::min(length - start, kAtOnce);
      int sums[kAtOnce];
      std::fill_n(sums, count, 1 << (shift - 1));
      for (int tap = 0; tap < taps.count; ++tap) {
        const uint8_t* from = in + (taps.first[line] + tap) * in_step + start;
        const int16_t weight = taps.weights[size_t(line) * taps.count + tap];
        for (int n = 0; n < count; ++n) sums[n] += from[n] * weight;
      }
      uint8_t* to = out + line * out_step + start;
      for (int n = 0; n < count; ++n) to[n] = saturate(sums[n] >> shift);
    }
  }
}

void scale(const uint8_t* in, const float* gain, const float* bias, int length, float* out) {
  for (int n = 0; n < length; ++n) out[n] = in[n] * gain[n] + bias[n];
}

// Transforms each column, and writes it as a row.
void dct_pass(const int16_t (&in)[8][8], int shift, int16_t (&out)[8][8]) {
  for (int x = 0; x < 8; ++x) {
    for (int n = 0; n < 4; ++n) {
      const int pair = n == 1 || n == 2;
      const int turn = in[2][x] * dct::kEven[pair][0] + in[6][x] * dct::kEven[pair][1];
      const int even = (in[0][x] + (pair ? -in[4][x] : in[4][x])) * dct::kUnit +
                       (n < 2 ? turn : -turn) + (1 << (shift - 1));
      int odd = 0;
      for (int k = 0; k < 4; ++k) odd += in[2 * k + 1][x] * dct::kOdd[n][k];
      out[x][n] = int16_t(std::clamp((even + odd) >> shift, INT16_MIN, INT16_MAX));
      out[x][7 - n] = int16_t(std::clamp((even - odd) >> shift, INT16_MIN, INT16_MAX));
    }
  }
}

bool inverse_dct(int16_t* blocks, int pairs, const int16_t* quantization, uint8_t* out,
                 ptrdiff_t out_step) {
  int magnitudes = 0;
  for (int block = 0; block < 2 * pairs; ++block) {
    const int16_t* in = blocks + block / 2 * 128 + block % 2 * 8;
    int16_t values[8][8], columns[8][8];
    for (int y = 0; y < 8; ++y) {
      for (int x = 0; x < 8; ++x) values[y][x] = int16_t(in[16 * y + x] * quantization[8 * y + x]);
    }
    dct_pass(values, dct::kFirstShift, columns);
    dct_pass(columns, dct::kSecondShift, values);
    for (int y = 0; y < 8; ++y) {
      for (int x = 0; x < 8; ++x) {
        magnitudes |= std::abs(columns[y][x]);
        out[y * out_step + 8 * block + x] = saturate(values[y][x] + 128);
      }
    }
  }
  std::fill_n(blocks, 128 * pairs, 0);
  return magnitudes < dct::kTooLarge;
}

template <int kSide>
bool reduced_dct(int16_t* blocks, int pairs, const int16_t* quantization, uint8_t* out,
                 ptrdiff_t out_step) {
  using Reduced = dct::Reduced<kSide>;
  const auto transform = [](const int16_t (&in)[8], int output, int shift) {
    shift += Reduced::kExtraShift;
    uint32_t sum = 1 << (shift - 1);  // It wraps as a vector's does.
    for (int k = 0; k < 8; ++k) sum -= in[k] * Reduced::kNegated[output][k];
    return int16_t(std::clamp(int32_t(sum) >> shift, INT16_MIN, INT16_MAX));
  };
  int magnitudes = 0;
  for (int block = 0; block < 2 * pairs; ++block) {
    const int16_t* in = blocks + block / 2 * 128 + block % 2 * 8;
    int16_t rows[kSide][8];
    for (int x = 0; x < 8; ++x) {
      int16_t column[8];
      for (int y = 0; y < 8; ++y) column[y] = int16_t(in[16 * y + x] * quantization[8 * y + x]);
      for (int y = 0; y < kSide; ++y) {
        rows[y][x] = transform(column, y, dct::kFirstShift);
        magnitudes |= std::abs(rows[y][x]);
      }
    }
    for (int y = 0; y < kSide; ++y) {
      uint8_t* to = out + y * out_step + kSide * block;
      for (int x = 0; x < kSide; ++x)
        to[x] = saturate(transform(rows[y], x, dct::kSecondShift) + 128);
    }
  }
  std::fill_n(blocks, 128 * pairs, 0);
  return magnitudes < dct::kTooLarge;
}

bool block_means(int16_t* blocks, int pairs, const int16_t* quantization, uint8_t* out, ptrdiff_t) {
  constexpr int kWrapsInLibjpeg = 512;
  int magnitudes = 0;
  for (int block = 0; block < 2 * pairs; ++block) {
    const int mean = (blocks[block / 2 * 128 + block % 2 * 8] * quantization[0] + 4) >> 3;
    magnitudes |= std::abs(mean);
    out[block] = saturate(mean + 128);
  }
  std::fill_n(blocks, 128 * pairs, 0);
  return magnitudes < kWrapsInLibjpeg;
}

void upsample(const uint8_t* near, const uint8_t* far, int length, int even_bias, int odd_bias,
              uint8_t* out) {
  const auto blend = [=](int n) { return 3 * near[n] + far[n]; };
  for (int n = 0; n < length; ++n) {
    out[2 * n] = uint8_t((3 * blend(n) + blend(n - 1) + even_bias) >> 4);
    out[2 * n + 1] = uint8_t((3 * blend(n) + blend(n + 1) + odd_bias) >> 4);
  }
}

void to_rgb(const uint8_t* luma, const uint8_t* cb, const uint8_t* cr, int length,
            uint8_t* __restrict out, ptrdiff_t plane_step) {
  for (int n = 0; n < length; ++n) {
    const int base = (luma[n] << 16) + (1 << 15), blue = cb[n] - 128, red = cr[n] - 128;
    out[n] = saturate((base + ycc::kRedOfCr * red) >> 16);
    out[n + plane_step] = saturate((base + ycc::kGreenOfCb * blue + ycc::kGreenOfCr * red) >> 16);
    out[n + 2 * plane_step] = saturate((base + ycc::kBlueOfCb * blue) >> 16);
  }
}

void split(const uint8_t* __restrict in, int length, uint8_t* __restrict out,
           ptrdiff_t plane_step) {
  for (int n = 0; n < length; ++n) {
    for (int plane = 0; plane < 3; ++plane) out[plane * plane_step + n] = in[3 * n + plane];
  }
}

}  // namespace

const Primitives kPortable = {
    transpose, weigh,  nullptr,
    scale,     scale,  {block_means, reduced_dct<2>, reduced_dct<4>, inverse_dct},
    upsample,  to_rgb, split};

}  // namespace raydl
