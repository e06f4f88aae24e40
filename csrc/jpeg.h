// Decodes a region of a JPEG, to the same pixels as libjpeg-turbo gives for the whole.
#pragma once

#include <optional>

#include "primitives.h"
#include "scan.h"

namespace raydl {

class JpegDecoder {
 public:
  explicit JpegDecoder(const Primitives& primitives) : primitives_(primitives) {}

  // RGB, or for one channel the luma. It is valid until the next call. There is none if the file
  // is not ordinary, within the region or outside it, or if the region does not lie in it.
  std::optional<Image<const uint8_t>> decode(const uint8_t* data, size_t size, Range rows,
                                             Range columns, int channels);

  // Whether the file is ordinary and has data for all its blocks. It makes no pixels.
  bool is_sound(const uint8_t* data, size_t size);

 private:
  // The decoded part of one component.
  struct Plane {
    uint8_t* data;
    ptrdiff_t step;
    int top, left;
    uint8_t* at(int row, int column) const { return data + (row - top) * step + (column - left); }
  };

  bool decode_planes(const JpegFile& file, Range rows, Range columns, int count);
  const uint8_t* chroma(const JpegFile& file, int component, int row, Range columns, uint8_t* line);

  const Primitives& primitives_;
  ScanReader scan_;
  Plane planes_[3];
  Scratch<uint8_t> coded_, samples_[3], lines_, pixels_;
  Scratch<int16_t> blocks_;
};

}  // namespace raydl
