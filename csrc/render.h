// One image from its file or its pixels to its place in a batch.
#pragma once

#include <variant>

#include "jpeg.h"
#include "resize.h"

namespace raydl {

// Along one axis: take `window`, resize it to `size`, keep `kept` of that, and perhaps reverse it.
struct Axis {
  Range window;
  int size;
  Range kept;
  bool is_flipped;
};

struct Task {
  std::variant<Jpeg, Image<const uint8_t>> source;
  Axis down, across;
  Filter filter;
  bool antialias;
  std::variant<Image<uint8_t>, Image<float>> target;
  std::vector<float> gain, bias;    // For a target of floats: one of each for a channel.
  bool outgrows_the_cache = false;  // Whether those floats are part of a batch that does.
};

// Keeps its working memory between images. It is for one thread at a time.
class Renderer {
 public:
  explicit Renderer(const Primitives& primitives)
      : primitives_(primitives), decoder_(primitives), resizer_(primitives) {}

  // False, with nothing written, if the source is a JPEG that another decoder must judge.
  // Throws `std::invalid_argument` if the sizes in the task do not fit together.
  bool render(const Task& task);

  std::optional<Index> make_index(const uint8_t* data, size_t size) {
    return decoder_.make_index(data, size);
  }

  double decode_seconds = 0;

 private:
  using Source = Image<const uint8_t>;

  template <typename T>
  bool render_to(const Task& task, Image<T> out);
  std::optional<Source> read(const Task& task, Range rows, Range columns, int channels);
  void write(const Task& task, const Source& in, const Image<uint8_t>& out);
  void write(const Task& task, const Source& in, const Image<float>& out);

  const Primitives& primitives_;
  JpegDecoder decoder_;
  Resizer resizer_;
  Scratch<uint8_t> bytes_;
  Scratch<float> factors_;
};

}  // namespace raydl
