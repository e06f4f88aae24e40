#include "render.h"

#include <atomic>
#include <chrono>
#include <cstring>
#include <type_traits>

namespace raydl {
namespace {

// So that no product of two sizes and a strip overflows an int.
constexpr int kLongestRow = 1 << 27, kMostChannels = 1 << 16;

template <typename T>
void check(const Image<T>& image) {
  require(Range{0, image.channels}.lies_in(kMostChannels) &&
              Range{0, image.width}.lies_in(kLongestRow / image.channels),
          "an image is empty or too wide");
  require(image.is_planar() || image.is_interleaved(), "an image has gaps within its rows");
}

void check(const Axis& axis, int outputs) {
  require(axis.window.lies_in(kLongestRow) && Range{0, axis.size}.lies_in(kLongestRow) &&
              axis.kept.lies_in(axis.size) && axis.kept.length == outputs,
          "the geometry does not fit the target");
}

Range within(Range outer, Range inner) { return {outer.start + inner.start, inner.length}; }

}  // namespace

bool Renderer::render(const Task& task) {
  return std::visit([&](const auto& out) { return render_to(task, out); }, task.target);
}

template <typename T>
bool Renderer::render_to(const Task& task, Image<T> out) {
  const Axis &down = task.down, &across = task.across;
  check(out), check(down, out.height), check(across, out.width);
  if (down.is_flipped) out.data = out.at(out.height - 1), out.row_step = -out.row_step;

  const auto* pixels = std::get_if<Source>(&task.source);
  const bool can_write = out.is_planar() == (!pixels || pixels->is_planar()) ||
                         (std::is_same_v<T, uint8_t> && out.is_planar() && out.channels == 3);
  if (down.size == down.window.length && across.size == across.window.length &&
      !across.is_flipped && can_write && (out.width > 1 || out.channels == 1)) {
    const auto in = read(task, within(down.window, down.kept), within(across.window, across.kept),
                         out.channels);
    if (in) write(task, *in, out);
    return in.has_value();
  }

  const auto taps = [&](const Axis& axis) {
    return make_taps(axis.window.length, axis.size, axis.kept, task.filter, task.antialias);
  };
  const Taps rows = taps(down), columns = taps(across);
  const auto in = read(task, within(down.window, rows.inputs),
                       within(across.window, columns.inputs), out.channels);
  if (!in) return false;
  if constexpr (std::is_same_v<T, uint8_t>) {
    resizer_.resize(*in, rows, columns, across.is_flipped, out);
  } else {  // Through bytes in the same layout, which stay in the processor's cache.
    const ptrdiff_t step = ptrdiff_t(out.width) * out.channels;
    const ptrdiff_t column = out.is_planar() ? 1 : out.channels;
    const ptrdiff_t channel = out.is_planar() ? out.width : 1;
    uint8_t* bytes = bytes_.reserve(size_t(step) * out.height);
    resizer_.resize(*in, rows, columns, across.is_flipped,
                    {bytes, out.height, out.width, out.channels, step, column, channel});
    write(task, {bytes, out.height, out.width, out.channels, step, column, channel}, out);
  }
  return true;
}

std::optional<Renderer::Source> Renderer::read(const Task& task, Range rows, Range columns,
                                               int channels) {
  if (const auto* pixels = std::get_if<Source>(&task.source)) {
    check(*pixels);
    require(rows.lies_in(pixels->height) && columns.lies_in(pixels->width) &&
                pixels->channels == channels,
            "the geometry does not fit the source");
    return pixels->cut(rows, columns);
  }
  require(channels == 1 || channels == 3, "a JPEG decodes to one or three channels");
  const Jpeg& jpeg = std::get<Jpeg>(task.source);
  require(jpeg.shrink > 0 && 8 % jpeg.shrink == 0, "a JPEG shrinks by 1, 2, 4 or 8");
  const auto started = std::chrono::steady_clock::now();
  const auto image = decoder_.decode(jpeg, rows, columns, channels);
  decode_seconds +=
      std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
  return image;
}

// These two take images of one size and layout. RGB bytes may also go from interleaved to planar.

void Renderer::write(const Task&, const Source& in, const Image<uint8_t>& out) {
  if (in.is_planar() != out.is_planar()) {
    for (int row = 0; row < out.height; ++row) {
      primitives_.split(in.at(row), out.width, out.at(row), out.channel_step);
    }
    return;
  }
  for (int run = 0; run < out.runs(); ++run) {
    for (int row = 0; row < out.height; ++row) {
      std::memcpy(out.at(row, 0, run), in.at(row, 0, run), out.run_length());
    }
  }
}

void Renderer::write(const Task& task, const Source& in, const Image<float>& out) {
  require(task.gain.size() == size_t(out.channels) && task.bias.size() == size_t(out.channels),
          "floats need a gain and a bias for each channel");
  const int length = out.run_length();
  const auto scale = task.outgrows_the_cache ? primitives_.scale_to_memory : primitives_.scale;
  float *gain = factors_.reserve(2 * size_t(length)), *bias = gain + length;
  for (int run = 0; run < out.runs(); ++run) {
    for (int n = 0; n < length; ++n) {
      const int channel = out.is_planar() ? run : n % out.channels;
      gain[n] = task.gain[channel], bias[n] = task.bias[channel];
    }
    for (int row = 0; row < out.height; ++row) {
      scale(in.at(row, 0, run), gain, bias, length, out.at(row, 0, run));
    }
  }
  if (task.outgrows_the_cache) std::atomic_thread_fence(std::memory_order_seq_cst);
}

}  // namespace raydl
