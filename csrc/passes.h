// What follows the resize: colour, blur and warps. Each has the roundings of its NumPy twin.
//
// All images are planar. These throw `std::invalid_argument` if the sizes do not fit together.
#pragma once

#include <array>
#include <vector>

#include "image.h"

namespace raydl {

class Passes {
 public:
  using In = Image<const uint8_t>;
  using Out = Image<uint8_t>;
  using Luma = std::array<float, 3>;  // The weight of each channel in grey.

  explicit Passes(bool use_avx2) : use_avx2_(use_avx2) {}

  // A table, or counts, is an image of 256 rows and one column.
  void look_up(In in, In tables, Out out) const;
  void count(In in, Image<int64_t> counts) const;

  void grey(In in, Luma luma, Out out) const;
  void saturate(In in, Luma luma, float factor, float rest, Out out) const;
  void shift_hue(In in, float sixths, Out out) const;

  // A video's 4:2:0 planes to RGB, with the roundings of FFmpeg on x86. The matrix holds eight
  // times the luma of black, and then gains in 8192ths: of luma, of V for red, of U and of V for
  // green, and of U for blue.
  using YuvMatrix = std::array<int16_t, 6>;
  void from_yuv(In luma, In u, In v, YuvMatrix matrix, Out out) const;

  void blur(In in, const std::vector<float>& down, const std::vector<float>& across, Out out) const;
  void sharpen(In in, float rest, Out out) const;

  // `inverse` takes a point of `out` to one of `in`. Outside that lies `fill`, one for a channel.
  template <typename T>
  void warp(Image<const T> in, std::array<float, 6> inverse, bool is_bilinear,
            const std::vector<float>& fill, Image<T> out) const;

 private:
  // These loops are left to the compiler, which makes code for both kinds of processor.
  template <typename Work>
  void run(Work work) const {
    use_avx2_ ? run_with_avx2(work) : work();
  }

  template <typename Work>
#ifdef __x86_64__
  [[gnu::target("avx2,fma"), gnu::flatten]]
#endif
  static void run_with_avx2(Work work) {
    work();
  }

  template <typename T>
  static void check(const Image<T>& image, int height, int width, int channels) {
    require(image.is_planar() && height > 0 && width > 0 && image.height == height &&
                image.width == width && image.channels == channels,
            "an image is empty, not planar, or of another size");
  }

  const bool use_avx2_;
};

}  // namespace raydl
