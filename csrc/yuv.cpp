#include <algorithm>

#include "passes.h"

namespace raydl {
namespace {

constexpr int kPixelsAtOnce = 512;

// The upper half of a product, which is one instruction for 16 values.
int16_t scaled(int16_t value, int16_t gain) { return int16_t(value * gain >> 16); }

uint8_t clamped(int16_t value) {
  return uint8_t(std::min<int16_t>(std::max<int16_t>(value, 0), 255));
}

// What the chroma adds to each channel, for each pixel of a row.
struct Shifts {
  int16_t red[kPixelsAtOnce], green[kPixelsAtOnce], blue[kPixelsAtOnce];
};

void find_shifts(const uint8_t* __restrict u, const uint8_t* __restrict v, int count,
                 Passes::YuvMatrix matrix, Shifts& __restrict shifts) {
  const auto [black, luma_gain, v_to_red, u_to_green, v_to_green, u_to_blue] = matrix;
  for (int n = 0; n < count; ++n) {
    const int16_t own_u = int16_t(u[n] * 8 - 1024);
    const int16_t own_v = int16_t(v[n] * 8 - 1024);
    const int16_t green = int16_t(scaled(own_u, u_to_green) + scaled(own_v, v_to_green));
    shifts.red[2 * n] = shifts.red[2 * n + 1] = scaled(own_v, v_to_red);
    shifts.green[2 * n] = shifts.green[2 * n + 1] = green;
    shifts.blue[2 * n] = shifts.blue[2 * n + 1] = scaled(own_u, u_to_blue);
  }
}

void convert_row(const uint8_t* __restrict luma, const Shifts& __restrict shifts, int count,
                 int16_t black, int16_t gain, uint8_t* __restrict red, uint8_t* __restrict green,
                 uint8_t* __restrict blue) {
  for (int x = 0; x < count; ++x) {
    const int16_t grey = scaled(int16_t(luma[x] * 8 - black), gain);
    red[x] = clamped(int16_t(grey + shifts.red[x]));
    green[x] = clamped(int16_t(grey + shifts.green[x]));
    blue[x] = clamped(int16_t(grey + shifts.blue[x]));
  }
}

}  // namespace

void Passes::from_yuv(In luma, In u, In v, YuvMatrix matrix, Out out) const {
  require(out.height % 2 == 0 && out.width % 2 == 0, "a frame has an odd side");
  check(luma, out.height, out.width, 1);
  check(u, out.height / 2, out.width / 2, 1);
  check(v, out.height / 2, out.width / 2, 1);
  check(out, luma.height, luma.width, 3);
  run([=] {
    Shifts shifts;
    for (int top = 0; top < out.height; top += 2) {
      for (int x = 0, count = 0; x < out.width; x += count) {
        count = std::min(kPixelsAtOnce, out.width - x);
        find_shifts(u.at(top / 2, x / 2), v.at(top / 2, x / 2), count / 2, matrix, shifts);
        for (int y = top; y < top + 2; ++y) {
          convert_row(luma.at(y, x), shifts, count, matrix[0], matrix[1], out.at(y, x, 0),
                      out.at(y, x, 1), out.at(y, x, 2));
        }
      }
    }
  });
}

}  // namespace raydl
