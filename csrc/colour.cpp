#include <algorithm>
#include <cmath>

#include "passes.h"

namespace raydl {
namespace {

float grey_of(float red, float green, float blue, const Passes::Luma& luma) {
  return std::floor(red * luma[0] + green * luma[1] + blue * luma[2]);
}

// `change(red, green, blue)` gives a function from a channel's number and value to its new value.
template <typename Change>
void change_row(const uint8_t* __restrict in, ptrdiff_t in_step, int width, uint8_t* __restrict red,
                uint8_t* __restrict green, uint8_t* __restrict blue, Change change) {
  for (int x = 0; x < width; ++x) {
    const float r = in[x], g = in[x + in_step], b = in[x + 2 * in_step];
    const auto channel = change(r, g, b);
    red[x] = uint8_t(int(channel(0, r)));
    green[x] = uint8_t(int(channel(1, g)));
    blue[x] = uint8_t(int(channel(2, b)));
  }
}

template <typename Change>
void change_pixels(Passes::In in, Passes::Out out, Change change) {
  for (int y = 0; y < in.height; ++y) {
    change_row(in.at(y), in.channel_step, in.width, out.at(y, 0, 0), out.at(y, 0, 1),
               out.at(y, 0, 2), change);
  }
}

}  // namespace

void Passes::look_up(In in, In tables, Out out) const {
  check(in, out.height, out.width, out.channels), check(out, in.height, in.width, in.channels);
  check(tables, 256, 1, in.channels);
  for (int channel = 0; channel < in.channels; ++channel) {
    uint8_t table[256];
    for (int value = 0; value < 256; ++value) table[value] = *tables.at(value, 0, channel);
    for (int y = 0; y < in.height; ++y) {
      const uint8_t* from = in.at(y, 0, channel);
      uint8_t* to = out.at(y, 0, channel);
#pragma GCC unroll 8
      for (int x = 0, width = in.width; x < width; ++x) to[x] = table[from[x]];
    }
  }
}

void Passes::count(In in, Image<int64_t> counts) const {
  check(in, in.height, in.width, counts.channels), check(counts, 256, 1, in.channels);
  for (int channel = 0; channel < in.channels; ++channel) {
    int64_t own[4][256] = {};  // Neighbours are often equal, and would wait for each other.
    for (int y = 0; y < in.height; ++y) {
      const uint8_t* from = in.at(y, 0, channel);
#pragma GCC unroll 4
      for (int x = 0; x < in.width; ++x) ++own[x & 3][from[x]];
    }
    for (int n = 0; n < 256; ++n) {
      *counts.at(n, 0, channel) = own[0][n] + own[1][n] + own[2][n] + own[3][n];
    }
  }
}

void Passes::grey(In in, Luma luma, Out out) const {
  check(in, out.height, out.width, 3), check(out, in.height, in.width, 1);
  run([=] {
    for (int y = 0; y < in.height; ++y) {
      const uint8_t *red = in.at(y, 0, 0), *green = in.at(y, 0, 1), *blue = in.at(y, 0, 2);
      uint8_t* to = out.at(y);
      for (int x = 0; x < in.width; ++x)
        to[x] = uint8_t(int(grey_of(red[x], green[x], blue[x], luma)));
    }
  });
}

void Passes::saturate(In in, Luma luma, float factor, float rest, Out out) const {
  check(in, out.height, out.width, 3), check(out, in.height, in.width, 3);
  run([=] {
    change_pixels(in, out, [=](float red, float green, float blue) {
      const float added = grey_of(red, green, blue, luma) * rest;
      return
          [=](int, float value) { return std::min(std::max(0.f, value * factor + added), 255.f); };
    });
  });
}

void Passes::shift_hue(In in, float sixths, Out out) const {
  check(in, out.height, out.width, 3), check(out, in.height, in.width, 3);
  require(std::abs(sixths) <= 6, "the shift is more than a full turn");
  run([=] {
    change_pixels(in, out, [=](float red, float green, float blue) {
      const float top = std::max(std::max(red, green), blue);
      const float spread = top - std::min(std::min(red, green), blue);
      const float if_green = blue - red + 2 * spread, if_blue = red - green + 4 * spread;
      const float around = red == top ? green - blue : green == top ? if_green : if_blue;
      const float hue = around / std::max(spread, 1e-12f) + sixths;
      return [=](int channel, float) {
        float place = hue + float(5 - 2 * channel);
        place -= 6 * std::floor(place / 6);
        const float depth = std::max(std::min(std::min(place, 4 - place), 1.f), 0.f);
        return (top - spread * depth) * float(255.999 / 255);
      };
    });
  });
}

}  // namespace raydl
