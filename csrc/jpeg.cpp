#include "jpeg.h"

#include <algorithm>

namespace raydl {
namespace {

// libjpeg repeats chroma that is at most two samples wide, and blends any other.
constexpr int kNarrowestBlended = 5;

// The MCUs that some pixels need. Halved chroma is blended with that of the next pixel.
Range mcus_for(Range pixels, int size, int mcu_size, bool is_halved) {
  const int margin = is_halved;
  const int first = std::max(pixels.start - margin, 0) / mcu_size;
  return {first, ceil_div(std::min(pixels.stop() + margin, size), mcu_size) - first};
}

}  // namespace

JpegDecoder::Layout::Layout(const JpegFile& file, int shrink) {
  const Component& luma = file.components[0];
  const int side = 8 / shrink;
  height = ceil_div(file.height, shrink), width = ceil_div(file.width, shrink);
  mcu_height = side * luma.down, mcu_width = side * luma.across;
  // libjpeg shrinks chroma less if it is halved both ways, and then need not double it again.
  const bool shrinks_chroma_less = shrink > 1 && luma.down == 2;
  block_sides[0] = side;
  block_sides[1] = block_sides[2] = shrinks_chroma_less ? 2 * side : side;
  is_halved_down = mcu_height > block_sides[1];
  is_halved_across = mcu_width > block_sides[1];
}

std::optional<Image<const uint8_t>> JpegDecoder::decode(const Jpeg& jpeg, Range rows, Range columns,
                                                        int channels) {
  JpegFile file;
  if (!read_jpeg(jpeg.data, jpeg.size, coded_, file)) return {};
  const Layout layout(file, jpeg.shrink);
  const int count = std::min(channels, file.component_count);
  if (!rows.lies_in(layout.height) || !columns.lies_in(layout.width) ||
      (layout.is_halved_across && layout.width < kNarrowestBlended) ||
      !decode_planes(file, layout, rows, columns, count, *jpeg.index)) {
    return {};
  }
  const Plane& luma = planes_[0];
  if (count == 1) {
    return {{luma.at(rows.start, columns.start), rows.length, columns.length, channels, luma.step,
             1, 0}};
  }

  const ptrdiff_t step = columns.length + kSpare, line = step + kSpare;
  uint8_t* pixels = pixels_.reserve(size_t(3) * step * rows.length);
  uint8_t* lines = lines_.reserve(2 * line);
  for (int row = rows.start; row < rows.stop(); ++row) {
    primitives_.to_rgb(luma.at(row, columns.start), chroma(layout, 1, row, columns, lines),
                       chroma(layout, 2, row, columns, lines + line), columns.length,
                       pixels + 3 * step * (row - rows.start), step);
  }
  if (jpeg.as_bgr) return {{pixels + 2 * step, rows.length, columns.length, 3, 3 * step, 1, -step}};
  return {{pixels, rows.length, columns.length, 3, 3 * step, 1, step}};
}

std::optional<Index> JpegDecoder::make_index(const uint8_t* data, size_t size) {
  JpegFile file;
  if (!read_jpeg(data, size, coded_, file)) return {};
  Index index;
  const bool is_sound =
      file.is_progressive
          ? progressive_.read(file, {}, {}, Coefficients(file, 0, 0, blocks_), index)
          : baseline_.open(file, index) && baseline_.finish();
  if (!is_sound) return {};
  return index;
}

// Of the first `count` components.
bool JpegDecoder::decode_planes(const JpegFile& file, const Layout& layout, Range rows,
                                Range columns, int count, Index& index) {
  const Range down = mcus_for(rows, layout.height, layout.mcu_height, layout.is_halved_down);
  const Range across = mcus_for(columns, layout.width, layout.mcu_width, layout.is_halved_across);
  for (int n = 0; n < count; ++n) {
    const int height = layout.block_sides[n] * file.components[n].down;
    const int width = layout.block_sides[n] * file.components[n].across;
    const ptrdiff_t step = width * across.length + 2 * kSpare;
    uint8_t* samples = samples_[n].reserve(size_t(step) * height * down.length + kSpare);
    planes_[n] = {samples + kSpare, step, height * down.start, width * across.start};
  }

  // A progressive file completes no block before its last scan. Any other goes row by row.
  const Coefficients blocks(file, file.is_progressive ? down.length : 1, across.length, blocks_);
  const auto transform = [&](int mcu_row, int row_of_blocks) {
    for (int n = 0; n < count; ++n) {
      const Component& own = file.components[n];
      const Plane& plane = planes_[n];
      const int side = layout.block_sides[n];
      const int pairs = ceil_div(own.across * across.length, 2);
      for (int row = 0; row < own.down; ++row) {
        int16_t* in = blocks.row(n, row_of_blocks * own.down + row);
        uint8_t* out = plane.at(side * (mcu_row * own.down + row), plane.left);
        if (!primitives_.inverse_dct_to(side)(in, pairs, own.quantization, out, plane.step)) {
          return false;
        }
      }
    }
    return true;
  };

  if (file.is_progressive) {
    if (!progressive_.read(file, down, across, blocks, index)) return false;
    for (int n = 0; n < down.length; ++n) {
      if (!transform(down.start + n, n)) return false;
    }
    return true;
  }
  if (!baseline_.open(file, index)) return false;
  for (int mcu_row = down.start; mcu_row < down.stop(); ++mcu_row) {
    const Range mcus = {mcu_row * file.mcus_across() + across.start, across.length};
    if (!baseline_.read(mcus, blocks) || !transform(mcu_row, 0)) return false;
  }
  return baseline_.finish();
}

// A sample for each of `columns`, made in `line` if the file has fewer.
const uint8_t* JpegDecoder::chroma(const Layout& layout, int component, int row, Range columns,
                                   uint8_t* line) {
  const Plane& plane = planes_[component];
  if (!layout.is_halved_across) return plane.at(row, columns.start);
  if (layout.block_sides[component] == 1) {  // libjpeg blends nothing at the smallest scale.
    for (int n = 0; n < columns.length; ++n) line[n] = *plane.at(row, (columns.start + n) / 2);
    return line;
  }

  const bool is_halved_down = layout.is_halved_down;
  const int near = is_halved_down ? row / 2 : row;
  const int far =
      is_halved_down ? std::clamp(near + (row % 2 ? 1 : -1), 0, (layout.height - 1) / 2) : row;
  const int first = columns.start / 2, last = (columns.stop() - 1) / 2;
  for (int each : {near, far}) {  // Past an edge of the image, its last sample repeats.
    if (first == 0) *plane.at(each, -1) = *plane.at(each, 0);
    if (last == (layout.width - 1) / 2) *plane.at(each, last + 1) = *plane.at(each, last);
  }
  primitives_.upsample(plane.at(near, first), plane.at(far, first), last + 1 - first,
                       is_halved_down ? 8 : 4, is_halved_down ? 7 : 8, line);
  return line + columns.start % 2;
}

}  // namespace raydl
