#include "jpeg.h"

#include <algorithm>

namespace raydl {
namespace {

// libjpeg repeats chroma that is at most two samples wide, and blends any other.
constexpr int kNarrowestBlended = 5;

// The MCUs that some pixels need. Halved chroma is blended with that of the next pixel.
Range mcus_for(Range pixels, int size, int mcu_size) {
  const int margin = mcu_size > 8;
  const int first = std::max(pixels.start - margin, 0) / mcu_size;
  return {first, ceil_div(std::min(pixels.stop() + margin, size), mcu_size) - first};
}

}  // namespace

std::optional<Image<const uint8_t>> JpegDecoder::decode(const uint8_t* data, size_t size,
                                                        Range rows, Range columns, int channels) {
  JpegFile file;
  if (!read_jpeg(data, size, coded_, file) || !rows.lies_in(file.height) ||
      !columns.lies_in(file.width) || (file.mcu_width() > 8 && file.width < kNarrowestBlended)) {
    return {};
  }
  const int count = std::min(channels, file.component_count);
  if (!scan_.open(file, &primitives_ != &kPortable) || !decode_planes(file, rows, columns, count) ||
      !scan_.finish()) {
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
    primitives_.to_rgb(luma.at(row, columns.start), chroma(file, 1, row, columns, lines),
                       chroma(file, 2, row, columns, lines + line), columns.length,
                       pixels + 3 * step * (row - rows.start), step);
  }
  return {{pixels, rows.length, columns.length, 3, 3 * step, 1, step}};
}

bool JpegDecoder::is_sound(const uint8_t* data, size_t size) {
  JpegFile file;
  return read_jpeg(data, size, coded_, file) && scan_.open(file, &primitives_ != &kPortable) &&
         scan_.finish();
}

// Of the first `count` components.
bool JpegDecoder::decode_planes(const JpegFile& file, Range rows, Range columns, int count) {
  const Range down = mcus_for(rows, file.height, file.mcu_height());
  const Range across = mcus_for(columns, file.width, file.mcu_width());
  const size_t row_size = size_t(kPairSize) * across.length;
  int16_t* memory = blocks_.reserve(4 * row_size);
  std::fill_n(memory, 4 * row_size, 0);
  int16_t* const blocks[3][2] = {
      {memory, memory + row_size}, {memory + 2 * row_size}, {memory + 3 * row_size}};

  for (int n = 0; n < count; ++n) {
    const int height = 8 * file.components[n].down, width = 8 * file.components[n].across;
    const ptrdiff_t step = width * across.length + 2 * kSpare;
    uint8_t* samples = samples_[n].reserve(size_t(step) * height * down.length + kSpare);
    planes_[n] = {samples + kSpare, step, height * down.start, width * across.start};
  }
  for (int mcu_row = down.start; mcu_row < down.stop(); ++mcu_row) {
    if (!scan_.read({mcu_row * file.mcus_across() + across.start, across.length}, blocks)) {
      return false;
    }
    for (int n = 0; n < count; ++n) {
      const Component& own = file.components[n];
      const Plane& plane = planes_[n];
      for (int row = 0; row < own.down; ++row) {
        uint8_t* out = plane.at(8 * (mcu_row * own.down + row), plane.left);
        const int pairs = ceil_div(own.across * across.length, 2);
        if (!primitives_.inverse_dct(blocks[n][row], pairs, own.quantization, out, plane.step)) {
          return false;
        }
      }
    }
  }
  return true;
}

// A sample for each of `columns`, made in `line` if the file has fewer.
const uint8_t* JpegDecoder::chroma(const JpegFile& file, int component, int row, Range columns,
                                   uint8_t* line) {
  const Plane& plane = planes_[component];
  if (file.mcu_width() == 8) return plane.at(row, columns.start);

  const bool is_halved_down = file.mcu_height() > 8;
  const int near = is_halved_down ? row / 2 : row;
  const int far =
      is_halved_down ? std::clamp(near + (row % 2 ? 1 : -1), 0, (file.height - 1) / 2) : row;
  const int first = columns.start / 2, last = (columns.stop() - 1) / 2;
  for (int each : {near, far}) {  // Past an edge of the image, its last sample repeats.
    if (first == 0) *plane.at(each, -1) = *plane.at(each, 0);
    if (last == (file.width - 1) / 2) *plane.at(each, last + 1) = *plane.at(each, last);
  }
  primitives_.upsample(plane.at(near, first), plane.at(far, first), last + 1 - first,
                       is_halved_down ? 8 : 4, is_halved_down ? 7 : 8, line);
  return line + columns.start % 2;
}

}  // namespace raydl
