#include "sample.h"

#include <cmath>
#include <stdexcept>

namespace raydl {
namespace {

[[gnu::always_inline]] inline void sample_rows(Image<const float> in, Image<const float> grid,
                                               Image<float> out) {
  for (int row = 0; row < out.height; ++row) {
    for (int column = 0; column < out.width; ++column) {
      const float x = std::fma(*grid.at(row, column, 0) + 1, in.width / 2.f, -0.5f);
      const float y = std::fma(*grid.at(row, column, 1) + 1, in.height / 2.f, -0.5f);
      if (!(x >= -1 && y >= -1 && double(x) < in.width && double(y) < in.height)) {
        for (int channel = 0; channel < out.channels; ++channel) *out.at(row, column, channel) = 0;
        continue;
      }
      const int left = int(std::floor(x)), top = int(std::floor(y));
      const float east = x - left, west = 1 - east, south = y - top, north = 1 - south;
      const bool is_inside = left >= 0 && top >= 0 && left + 1 < in.width && top + 1 < in.height;
      for (int channel = 0; channel < out.channels; ++channel) {
        const auto at = [&](int down, int across) {
          const bool exists = is_inside || (Range{top + down, 1}.lies_in(in.height) &&
                                            Range{left + across, 1}.lies_in(in.width));
          return exists ? *in.at(top + down, left + across, channel) : 0.f;
        };
        const float upper = std::fma(at(0, 1), north * east, at(0, 0) * (north * west));
        *out.at(row, column, channel) =
            std::fma(at(1, 1), south * east, std::fma(at(1, 0), south * west, upper));
      }
    }
  }
}

// The same code, in which `std::fma` is an instruction and not a call.
#ifdef __x86_64__
[[gnu::target("avx2,fma")]]
#endif
void sample_with_fma(Image<const float> in, Image<const float> grid, Image<float> out) {
  sample_rows(in, grid, out);
}

}  // namespace

void sample(const Image<const float>& in, const Image<const float>& grid, const Image<float>& out,
            bool has_fma) {
  if (grid.height != out.height || grid.width != out.width || grid.channels != 2 ||
      in.channels != out.channels) {
    throw std::invalid_argument("the grid or the source does not fit the target");
  }
  has_fma ? sample_with_fma(in, grid, out) : sample_rows(in, grid, out);
}

}  // namespace raydl
