// Resizing, flipping and changing the layout, in one pass.
#pragma once

#include "primitives.h"

namespace raydl {

class Resizer {
 public:
  explicit Resizer(const Primitives& primitives) : primitives_(primitives) {}

  // `in` is the inputs of the taps, and `out` has a pixel for each of their outputs.
  void resize(const Image<const uint8_t>& in, const Taps& down, const Taps& across, bool mirror,
              const Image<uint8_t>& out);

 private:
  void resize_transposed(const Image<const uint8_t>& in, const Taps& across, bool mirror,
                         const Image<uint8_t>& out);

  const Primitives& primitives_;
  Scratch<uint8_t> columns_, resized_columns_, rows_;
};

}  // namespace raydl
