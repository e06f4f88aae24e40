// Stricter than libjpeg: whatever that might refuse, mend or guess at is declined here.
#include "jpeg_file.h"

#include <cstring>
#include <numeric>

namespace raydl {
namespace {

enum Marker {
  kBaseline = 0xC0,
  kExtended = 0xC1,
  kHuffmanTables = 0xC4,
  kRestart0 = 0xD0,
  kStartOfImage = 0xD8,
  kEndOfImage = 0xD9,
  kStartOfScan = 0xDA,
  kQuantizationTables = 0xDB,
  kRestartInterval = 0xDD,
  kApp0 = 0xE0,
  kApp14 = 0xEE,
  kApp15 = 0xEF,
  kComment = 0xFE,
};
constexpr int kLongestSide = 65500;  // libjpeg's limit.

struct Bytes {
  const uint8_t* data;
  size_t size;

  // Null if too few are left.
  const uint8_t* take(size_t count) {
    if (count > size) return nullptr;
    data += count, size -= count;
    return data - count;
  }
};

int big_endian(const uint8_t* bytes) { return bytes[0] << 8 | bytes[1]; }

class HeaderParser {
 public:
  explicit HeaderParser(JpegFile& file) : file_(file) {}

  // Leaves `rest` at the coded data.
  bool parse(Bytes& rest) {
    const uint8_t* start = rest.take(2);
    if (!start || start[0] != 0xFF || start[1] != kStartOfImage) return false;
    while (const uint8_t* head = rest.take(4)) {
      if (head[0] != 0xFF || big_endian(head + 2) < 2) return false;
      const size_t size = big_endian(head + 2) - 2;
      const Bytes body = {rest.take(size), size};
      if (!body.data) return false;
      if (head[1] == kStartOfScan) return scan(body);
      if (!segment(head[1], body)) return false;
    }
    return false;
  }

 private:
  bool segment(int marker, Bytes body) {
    switch (marker) {
      case kBaseline:
      case kExtended:
        return frame(body);
      case kHuffmanTables:
        return huffman_tables(body);
      case kQuantizationTables:
        return quantization_tables(body);
      case kRestartInterval:
        if (body.size == 2) file_.restart_interval = big_endian(body.data);
        return body.size == 2;
      case kApp14:  // Adobe's says what the colours are, and 1 is YCbCr.
        if (body.size >= 12 && !std::memcmp(body.data, "Adobe", 5)) is_ycc_ &= body.data[11] == 1;
        return true;
      default:
        return (marker >= kApp0 && marker <= kApp15) || marker == kComment;
    }
  }

  bool frame(Bytes body) {
    const uint8_t* head = body.take(6);
    if (frame_components_ || !head || head[0] != 8 || (head[5] != 1 && head[5] != 3)) return false;
    file_.height = big_endian(head + 1), file_.width = big_endian(head + 3);
    file_.component_count = head[5];
    frame_components_ = body.data;
    return body.size == 3u * head[5] && Range{0, file_.height}.lies_in(kLongestSide) &&
           Range{0, file_.width}.lies_in(kLongestSide);
  }

  bool huffman_tables(Bytes body) {
    while (const uint8_t* head = body.take(17)) {
      const int count = std::accumulate(head + 1, head + 17, 0);
      const uint8_t* symbols = body.take(count);
      if (head[0] & ~0x11 || count > 256 || !symbols) return false;
      (head[0] >> 4 ? file_.ac_tables : file_.dc_tables)[head[0] & 1] = {head + 1, symbols};
    }
    return !body.size;
  }

  bool quantization_tables(Bytes body) {
    while (const uint8_t* table = body.take(65)) {
      if (table[0] > 3) return false;  // The high bits ask for 16-bit steps.
      quantization_[table[0]] = table + 1;
    }
    return !body.size;
  }

  bool scan(Bytes body) {
    const int count = file_.component_count;
    if (!frame_components_ || body.size != 4u + 2 * count || body.data[0] != count) return false;
    for (int n = 0; n < count; ++n) {
      if (!component(n, frame_components_ + 3 * n, body.data + 1 + 2 * n)) return false;
    }
    const uint8_t* spectrum = body.data + 1 + 2 * count;
    return spectrum[0] == 0 && spectrum[1] == 63 && spectrum[2] == 0 && (count == 1 || is_ycc_);
  }

  bool component(int number, const uint8_t* in_frame, const uint8_t* in_scan) {
    Component& own = file_.components[number];
    // Names other than 0, 1, 2 or 1, 2, 3 may mean other colours.
    const int name = in_frame[0], first_name = frame_components_[0];
    if (in_scan[0] != name || first_name > 1 || name != first_name + number) return false;

    const int sampling = in_frame[1];
    if (sampling != 0x11 && (number || (sampling != 0x21 && sampling != 0x22))) return false;
    if (file_.component_count > 1) own.across = sampling >> 4, own.down = sampling & 15;

    if (in_scan[1] & ~0x11 || in_frame[2] > 3 || !quantization_[in_frame[2]]) return false;
    own.dc_table = in_scan[1] >> 4, own.ac_table = in_scan[1] & 1;
    for (int n = 0; n < 64; ++n) own.quantization[kZigzag[n]] = quantization_[in_frame[2]][n];
    return file_.dc_tables[own.dc_table].counts && file_.ac_tables[own.ac_table].counts;
  }

  JpegFile& file_;
  const uint8_t* frame_components_ = nullptr;
  const uint8_t* quantization_[4] = {};
  bool is_ycc_ = true;
};

// The whole scan is checked, so that a crop does not decide whether a file is declined for this.
bool unstuff(Bytes rest, uint8_t* out, std::vector<size_t>& intervals) {
  size_t size = 0;
  intervals = {0};
  while (const void* found = std::memchr(rest.data, 0xFF, rest.size)) {
    const size_t plain = static_cast<const uint8_t*>(found) - rest.data;
    std::memcpy(out + size, rest.take(plain), plain);
    size += plain;
    const uint8_t* marker = rest.take(2);
    if (!marker) return false;
    if (marker[1] == 0) {
      out[size++] = 0xFF;
      continue;
    }
    const int restart = kRestart0 + (intervals.size() - 1) % 8;
    intervals.push_back(size);
    if (marker[1] != restart) return marker[1] == kEndOfImage;
  }
  return false;
}

}  // namespace

bool read_jpeg(const uint8_t* data, size_t size, Scratch<uint8_t>& scratch, JpegFile& file) {
  Bytes rest = {data, size};
  if (!HeaderParser(file).parse(rest)) return false;
  uint8_t* scan = scratch.reserve(rest.size + kScanPadding);
  if (!unstuff(rest, scan, file.intervals)) return false;
  file.scan = scan;
  const int mcus = file.mcu_count();
  // No block takes under two bits. This keeps a few bytes from asking for much memory.
  if (4 * file.intervals.back() < size_t(mcus) * file.component_count) return false;
  if (!file.restart_interval) file.restart_interval = mcus;
  return file.intervals.size() == 1u + ceil_div(mcus, file.restart_interval);
}

}  // namespace raydl
