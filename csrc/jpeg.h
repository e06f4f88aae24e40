// Decodes a region of a JPEG, to the same pixels as libjpeg-turbo gives for the whole.
#pragma once

#include <optional>

#include "primitives.h"
#include "progressive.h"
#include "scan.h"

namespace raydl {

struct Jpeg {
  const uint8_t* data;
  size_t size;
  int shrink;  // It is decoded 1, 2, 4 or 8 times smaller than it is stored.
  bool as_bgr;
  Index* index;  // If it is empty, decoding fills it. It is of no use if the file is declined.
};

class JpegDecoder {
 public:
  explicit JpegDecoder(const Primitives& primitives)
      : primitives_(primitives),
        baseline_(&primitives != &kPortable),
        progressive_(&primitives != &kPortable) {}

  // Colour, or for one channel the luma. It is valid until the next call. There is none if the file
  // is not ordinary, within the region or outside it, or if the region does not lie in it.
  std::optional<Image<const uint8_t>> decode(const Jpeg& jpeg, Range rows, Range columns,
                                             int channels);

  // There is none unless the file is ordinary and has data for all its blocks. It makes no pixels.
  std::optional<Index> make_index(const uint8_t* data, size_t size);

 private:
  // The sizes of what is decoded, in pixels.
  struct Layout {
    Layout(const JpegFile& file, int shrink);

    int height, width, mcu_height, mcu_width;
    int block_sides[3];
    bool is_halved_down, is_halved_across;  // The chroma, once it is decoded.
  };

  // The decoded part of one component.
  struct Plane {
    uint8_t* data;
    ptrdiff_t step;
    int top, left;
    uint8_t* at(int row, int column) const { return data + (row - top) * step + (column - left); }
  };

  bool decode_planes(const JpegFile& file, const Layout& layout, Range rows, Range columns,
                     int count, Index& index);
  const uint8_t* chroma(const Layout& layout, int component, int row, Range columns, uint8_t* line);

  const Primitives& primitives_;
  ScanReader baseline_;
  ProgressiveReader progressive_;
  Plane planes_[3];
  Scratch<uint8_t> coded_, samples_[3], lines_, pixels_;
  Scratch<int16_t> blocks_;
};

}  // namespace raydl
