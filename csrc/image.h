// Views of pixels, and the memory that the kernels work in.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <stdexcept>

namespace raydl {

inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

struct Range {
  int start = 0, length = 0;
  int stop() const { return start + length; }
  bool lies_in(int size) const { return start >= 0 && length > 0 && length <= size - start; }
};

// Steps count elements, and may be negative.
template <typename T>
struct Image {
  T* data = nullptr;
  int height = 0, width = 0, channels = 0;
  ptrdiff_t row_step = 0, column_step = 0, channel_step = 0;

  T* at(int row, int column = 0, int channel = 0) const {
    return data + row * row_step + column * column_step + channel * channel_step;
  }
  Image cut(Range rows, Range columns) const {
    Image part = *this;
    part.data = at(rows.start, columns.start);
    part.height = rows.length, part.width = columns.length;
    return part;
  }

  // A row must be one run of elements for each channel, or a single run for all of them.
  bool is_planar() const { return width == 1 || column_step == 1; }
  bool is_interleaved() const { return channel_step == 1 && column_step == channels; }
  int runs() const { return is_planar() ? channels : 1; }
  int run_length() const { return is_planar() ? width : width * channels; }
};

// Grows as needed and keeps nothing, since page faults cost more than the kernels do.
// It starts on a cache line, so that fewer vectors straddle two.
template <typename T>
class Scratch {
 public:
  T* reserve(size_t size) {
    if (size > size_) {
      size_ = 0;
      data_.reset(new (kCacheLine) T[size]());
      size_ = size;
    }
    return data_.get();
  }

 private:
  static constexpr std::align_val_t kCacheLine{64};
  struct Free {
    void operator()(T* data) const { ::operator delete[](data, kCacheLine); }
  };

  std::unique_ptr<T[], Free> data_;
  size_t size_ = 0;
};

inline int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }

}  // namespace raydl
