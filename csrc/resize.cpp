// Across first and then down, rounding to bytes between the two, as torch does.
#include "resize.h"

#include <algorithm>

namespace raydl {
namespace {

// Transposed, a strip has a line for each channel of each pixel. This is the step within one run.
template <typename T>
ptrdiff_t line_step(const Image<T>& image) {
  return ptrdiff_t(kStrip) * image.runs();
}

}  // namespace

void Resizer::resize(const Image<const uint8_t>& in, const Taps& down, const Taps& across,
                     bool mirror, const Image<uint8_t>& out) {
  const int run = out.run_length();
  Image<uint8_t> rows = out;  // In the same layout, but as high as the input.
  rows.height = in.height;
  rows.row_step = ptrdiff_t(out.width) * out.channels;
  if (out.is_planar()) rows.channel_step = run;
  rows.data = rows_.reserve(size_t(in.height + down.count) * rows.row_step);

  const bool is_done = primitives_.weigh_across && in.is_planar() && out.is_planar() &&
                       primitives_.weigh_across(across, mirror, in, rows);
  if (!is_done) resize_transposed(in, across, mirror, rows);
  for (int n = 0; n < out.runs(); ++n) {
    primitives_.weigh(down, rows.at(0, 0, n), rows.row_step, run, out.at(0, 0, n), out.row_step);
  }
}

// A strip of rows is transposed, so that going across is a weighted sum of lines too. Mirroring
// and the layout then cost nothing: they only decide where a line is written.
void Resizer::resize_transposed(const Image<const uint8_t>& in, const Taps& across, bool mirror,
                                const Image<uint8_t>& out) {
  const int pixel = kStrip * in.channels, strip = std::min(kStrip, in.height);
  uint8_t* columns = columns_.reserve(size_t(in.width + across.count) * pixel);
  uint8_t* resized = resized_columns_.reserve(size_t(out.width) * pixel);
  for (int start = 0; start < in.height; start += strip) {
    const int top = std::min(start, in.height - strip);
    for (int n = 0; n < in.runs(); ++n) {
      primitives_.transpose(in.at(top, 0, n), in.row_step, strip, in.run_length(),
                            columns + n * kStrip, line_step(in));
    }
    uint8_t* first = mirror ? resized + ptrdiff_t(out.width - 1) * pixel : resized;
    primitives_.weigh(across, columns, pixel, pixel, first, mirror ? -pixel : pixel);
    for (int n = 0; n < out.runs(); ++n) {
      primitives_.transpose(resized + n * kStrip, line_step(out), out.run_length(), strip,
                            out.at(top, 0, n), out.row_step);
    }
  }
}

}  // namespace raydl
