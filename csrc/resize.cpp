// Across first and then down, rounding to bytes between the two, as torch does.
//
// A strip of rows is transposed, so that going across is a weighted sum of lines too. Mirroring
// and the layout then cost nothing: they only decide where a line is written.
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
  const int pixel = kStrip * in.channels, strip = std::min(kStrip, in.height);
  const ptrdiff_t row_step = ptrdiff_t(out.width) * out.channels, run = out.run_length();
  uint8_t* columns = columns_.reserve(size_t(in.width + across.count) * pixel);
  uint8_t* resized = resized_columns_.reserve(size_t(out.width) * pixel);
  uint8_t* rows = rows_.reserve(size_t(in.height + down.count) * row_step);

  for (int start = 0; start < in.height; start += strip) {
    const int top = std::min(start, in.height - strip);
    for (int n = 0; n < in.runs(); ++n) {
      primitives_.transpose(in.at(top, 0, n), in.row_step, strip, in.run_length(),
                            columns + n * kStrip, line_step(in));
    }
    uint8_t* first = mirror ? resized + ptrdiff_t(out.width - 1) * pixel : resized;
    primitives_.weigh(across, columns, pixel, pixel, first, mirror ? -pixel : pixel);
    for (int n = 0; n < out.runs(); ++n) {
      primitives_.transpose(resized + n * kStrip, line_step(out), run, strip,
                            rows + top * row_step + n * run, row_step);
    }
  }
  for (int n = 0; n < out.runs(); ++n) {
    primitives_.weigh(down, rows + n * run, row_step, run, out.at(0, 0, n), out.row_step);
  }
}

}  // namespace raydl
