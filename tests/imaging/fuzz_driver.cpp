// Runs the kernels without Python, so that they can be built with the sanitizers.
//
// A case on stdin is a `Case` and then a file. The answer on stdout is one byte that says whether
// the file was decoded, and if so the HWC pixels.
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>

#include "passes.h"
#include "render.h"

using namespace raydl;

struct Case {
  int file_size, shrink, channels, radius, antialias, is_planar, other_height, other_width;
  struct {
    int start, length, size, kept_start, kept_length, is_flipped;
    operator Axis() const {
      return {{start, length}, size, {kept_start, kept_length}, is_flipped != 0};
    }
  } down, across;
};

template <typename T>
Image<T> image_in(std::vector<T>& memory, int height, int width, int channels, bool is_planar) {
  memory = std::vector<T>(size_t(height) * width * channels);
  if (is_planar) return {memory.data(), height, width, channels, width, 1, height * width};
  return {memory.data(), height, width, channels, width * channels, channels, 1};
}

struct Result {
  std::vector<uint8_t> pixels;  // Empty if the file was declined.
  std::vector<float> resized_again;
  std::vector<uint8_t> filtered;
};

// Each pass in turn, on planar pixels.
std::vector<uint8_t> filtered(const Case& given, std::vector<uint8_t> pixels, bool use_avx2) {
  const int height = given.down.kept_length, width = given.across.kept_length;
  const Passes passes(use_avx2);
  const auto next = [&](auto pass) {
    std::vector<uint8_t> memory;
    const auto out = image_in(memory, height, width, given.channels, true);
    pass(Passes::In{pixels.data(), height, width, given.channels, width, 1, height * width}, out);
    pixels = memory;
  };
  const float a = given.other_height / 35.f, b = given.other_width / 35.f - 1;
  const std::vector<float> down(given.other_height | 1, a / 70),
      across(given.other_width | 1, 0.04f);
  const std::vector<float> fill(given.channels, 9);
  next([&](auto in, auto out) { passes.blur(in, down, across, out); });
  next([&](auto in, auto out) { passes.sharpen(in, b, out); });
  next([&](auto in, auto out) {
    passes.warp(in, {a, b, -2, -b, a, 1}, given.antialias, fill, out);
  });
  if (given.channels == 3) {
    next([&](auto in, auto out) { passes.shift_hue(in, 3 * b, out); });
    next([&](auto in, auto out) { passes.saturate(in, {0.3f, 0.59f, 0.11f}, a, 1 - a, out); });
  }
  return pixels;
}

void spoil(Index& index, unsigned seed) {
  std::minstd_rand chance(seed);
  const uint32_t most = index.back().position + 64;
  for (Checkpoint& each : index) {
    each = {uint32_t(chance() % most), {int16_t(chance())}, uint16_t(chance() % 3)};
  }
  if (chance() % 8 == 0) index.pop_back();
}

Result run(const Case& given, const std::vector<uint8_t>& file, const Primitives& primitives) {
  // New each time, since memory left from a larger image would hide an overrun.
  const auto renderer = [&] { return std::make_unique<Renderer>(primitives); };
  const int height = given.down.kept_length, width = given.across.kept_length;
  const Filter filter = Filter(given.radius);
  std::vector<uint8_t> memory;
  const auto out = image_in(memory, height, width, given.channels, given.is_planar);
  Result result;
  Index index;
  Task task = {Jpeg{file.data(), file.size(), given.shrink, false, &index},
               given.down,
               given.across,
               filter,
               given.antialias != 0,
               out,
               {},
               {}};
  const bool is_sound = renderer()->make_index(file.data(), file.size()).has_value();
  if (!renderer()->render(task)) return result;
  if (!is_sound || index.empty()) std::abort();

  // The index is now full, and must give the same pixels. A wrong one may give any.
  const std::vector<uint8_t> without_index = memory;
  std::fill(memory.begin(), memory.end(), 0);
  if (!renderer()->render(task) || memory != without_index) std::abort();
  spoil(index, given.other_height * 71 + given.other_width);
  renderer()->render(task);
  std::copy(without_index.begin(), without_index.end(), memory.begin());

  for (int n = 0; n < height * width * given.channels; ++n) {
    const int pixel = n / given.channels;
    result.pixels.push_back(*out.at(pixel / width, pixel % width, n % given.channels));
  }

  if (given.is_planar) result.filtered = filtered(given, memory, &primitives != &kPortable);

  const int rows = given.other_height, columns = given.other_width;
  task.source = Image<const uint8_t>{out.data,     height,          width,           out.channels,
                                     out.row_step, out.column_step, out.channel_step};
  task.down = {{0, height}, rows, {0, rows}, false};
  task.across = {{0, width}, columns, {0, columns}, false};
  task.target = image_in(result.resized_again, rows, columns, given.channels, rows % 2);
  task.gain.assign(given.channels, 0.3f), task.bias.assign(given.channels, -0.7f);
  renderer()->render(task);
  return result;
}

int main() {
  Case given;
  while (std::fread(&given, sizeof given, 1, stdin)) {
    std::vector<uint8_t> file(given.file_size);
    if (!file.empty() && !std::fread(file.data(), file.size(), 1, stdin)) return EXIT_FAILURE;
    const Result portable = run(given, file, kPortable);
    for (const Primitives* primitives : {avx2(), avx512()}) {
      if (!primitives) continue;
      const Result fast = run(given, file, *primitives);
      if (fast.pixels != portable.pixels || fast.resized_again != portable.resized_again ||
          fast.filtered != portable.filtered) {
        std::fputs("The vector code and the portable code differ\n", stderr);
        return EXIT_FAILURE;
      }
    }
    std::putchar(!portable.pixels.empty());
    if (!portable.pixels.empty()) {
      std::fwrite(portable.pixels.data(), portable.pixels.size(), 1, stdout);
    }
    std::fflush(stdout);
  }
}
