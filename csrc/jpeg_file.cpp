// Stricter than libjpeg: whatever that might refuse, mend or guess at is declined here.
#include "jpeg_file.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <string_view>

namespace raydl {
namespace {

enum Marker {
  kBaseline = 0xC0,
  kExtended = 0xC1,
  kProgressive = 0xC2,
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
constexpr int kLongestSide = 65500;       // libjpeg's limit.
constexpr size_t kLargestFile = 1 << 29;  // Any position in it, in bits, fits a checkpoint.
constexpr size_t kMostScans = 64;
constexpr int kHighestLowBit = 5;  // No coefficient then overflows 16 bits.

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

// libjpeg ignores such a segment, but Pillow refuses the file.
bool is_metadata_cut_short(Bytes body) {
  const std::string_view text((const char*)body.data, body.size);
  const auto is_cut = [&](std::string_view name, size_t fewest_bytes) {
    return text.size() < fewest_bytes && text.substr(0, name.size()) == name;
  };
  return is_cut("JFIF", 14) || is_cut("Adobe", 12) || is_cut("ICC_PROFILE", 14);
}

// Leaves `rest` at the marker that ends the scan. The whole scan is checked, so that a crop does
// not decide whether a file is declined for this.
bool unstuff(Bytes& rest, uint8_t* out, std::vector<size_t>& intervals) {
  size_t size = 0;
  intervals = {0};
  while (const void* found = std::memchr(rest.data, 0xFF, rest.size)) {
    const size_t plain = static_cast<const uint8_t*>(found) - rest.data;
    std::memcpy(out + size, rest.take(plain), plain);
    size += plain;
    if (rest.size < 2) return false;
    if (rest.data[1] == 0) {
      out[size++] = 0xFF;
    } else {
      const int restart = kRestart0 + (intervals.size() - 1) % 8;
      intervals.push_back(size);
      if (rest.data[1] != restart) return true;
    }
    rest.take(2);
  }
  return false;
}

class Parser {
 public:
  // The coded data goes to `coded`, which has room for the whole file.
  Parser(JpegFile& file, uint8_t* coded) : file_(file), coded_(coded) {}

  bool parse(Bytes rest) {
    const uint8_t* start = rest.take(2);
    if (!start || start[0] != 0xFF || start[1] != kStartOfImage) return false;
    while (const uint8_t* marker = rest.take(2)) {
      if (marker[0] != 0xFF) return false;
      if (marker[1] == kEndOfImage) return is_complete();
      const uint8_t* length = rest.take(2);
      if (!length || big_endian(length) < 2) return false;
      const size_t size = big_endian(length) - 2;
      const Bytes body = {rest.take(size), size};
      if (!body.data) return false;
      if (!(marker[1] == kStartOfScan ? scan(body, rest) : segment(marker[1], body))) return false;
    }
    return false;
  }

 private:
  bool segment(int marker, Bytes body) {
    const bool may_precede_a_later_scan = marker == kHuffmanTables || marker == kRestartInterval;
    if (!file_.scans.empty() && (is_complete() || !may_precede_a_later_scan)) return false;
    if (is_metadata_cut_short(body)) return false;
    switch (marker) {
      case kBaseline:
      case kExtended:
      case kProgressive:
        file_.is_progressive = marker == kProgressive;
        return frame(body);
      case kHuffmanTables:
        return huffman_tables(body);
      case kQuantizationTables:
        return quantization_tables(body);
      case kRestartInterval:
        if (body.size == 2) next_scan_.restart_interval = big_endian(body.data);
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
      HuffmanSpec* tables = head[0] >> 4 ? next_scan_.ac_tables : next_scan_.dc_tables;
      tables[head[0] & 1] = {head + 1, symbols};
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

  bool scan(Bytes body, Bytes& rest) {
    if (!frame_components_ || file_.scans.size() == kMostScans) return false;
    if (file_.scans.empty() && !components()) return false;
    Scan& scan = file_.scans.emplace_back(next_scan_);
    if (body.size < 6 || body.size != 4u + 2 * body.data[0]) return false;
    scan.components = {body.data[1] - frame_components_[0], body.data[0]};
    if (!scan.components.lies_in(file_.component_count)) return false;
    body.take(1);
    for (int n = scan.components.start; n < scan.components.stop(); ++n) {
      const uint8_t* own = body.take(2);
      if (own[0] != frame_components_[3 * n] || own[1] & ~0x11) return false;
      scan.dc_table_of[n] = own[1] >> 4, scan.ac_table_of[n] = own[1] & 1;
    }
    return spectrum(body.data, scan) && coded_data(rest, scan);
  }

  bool components() {
    for (int number = 0; number < file_.component_count; ++number) {
      const uint8_t* in_frame = frame_components_ + 3 * number;
      Component& own = file_.components[number];
      // Names other than 0, 1, 2 or 1, 2, 3 may mean other colours.
      const int first_name = frame_components_[0];
      if (first_name > 1 || in_frame[0] != first_name + number) return false;

      const int sampling = in_frame[1];
      if (sampling != 0x11 && (number || (sampling != 0x21 && sampling != 0x22))) return false;
      if (file_.component_count > 1) own.across = sampling >> 4, own.down = sampling & 15;

      if (in_frame[2] > 3 || !quantization_[in_frame[2]]) return false;
      for (int n = 0; n < 64; ++n) own.quantization[kZigzag[n]] = quantization_[in_frame[2]][n];
      std::fill_n(bits_left_[number], 64, kAllBits);
    }
    return file_.component_count == 1 || is_ycc_;
  }

  // Reads which bits of which coefficients the scan gives. They must be the next ones that are due.
  bool spectrum(const uint8_t* bytes, Scan& scan) {
    const int high_bit = bytes[2] >> 4;
    scan.band = {bytes[0], bytes[1] + 1 - bytes[0]};
    scan.low_bit = bytes[2] & 15;
    scan.is_refinement = high_bit > 0;
    if (!scan.band.lies_in(64) || scan.low_bit > kHighestLowBit) return false;
    if (scan.is_refinement && scan.low_bit != high_bit - 1) return false;
    if (!file_.is_progressive) {
      const bool has_all =
          scan.band.length == 64 && scan.components.length == file_.component_count;
      if (!has_all || bytes[2]) return false;
    } else if (scan.band.start == 0) {
      if (scan.band.length > 1) return false;
    } else if (scan.components.length > 1 || bits_left_[scan.components.start][0] == kAllBits) {
      return false;
    }
    for (int component = scan.components.start; component < scan.components.stop(); ++component) {
      for (int n = scan.band.start; n < scan.band.stop(); ++n) {
        if (bits_left_[component][n] != (scan.is_refinement ? high_bit : kAllBits)) return false;
        bits_left_[component][n] = uint8_t(scan.low_bit);
      }
    }
    return true;
  }

  bool coded_data(Bytes& rest, Scan& scan) {
    const bool is_luma_alone = scan.components.stop() == 1;
    scan.units_down = is_luma_alone ? ceil_div(file_.height, 8) : file_.mcus_down();
    scan.units_across = is_luma_alone ? ceil_div(file_.width, 8) : file_.mcus_across();
    const int units = scan.units_down * scan.units_across;
    if (!scan.restart_interval) scan.restart_interval = units;

    if (!unstuff(rest, coded_, scan.intervals)) return false;
    scan.data = coded_;
    coded_ += scan.intervals.back();
    // No DC value takes under a bit. This keeps a few bytes from asking for much memory.
    const size_t fewest_bits = scan.band.start ? 0 : size_t(units) * scan.components.length;
    return 8 * scan.intervals.back() >= fewest_bits &&
           scan.intervals.size() == 1u + ceil_div(units, scan.restart_interval);
  }

  bool is_complete() const {
    const auto has_bits_left = [](const auto& own) { return *std::max_element(own, own + 64) > 0; };
    return !file_.scans.empty() && std::none_of(bits_left_, bits_left_ + 3, has_bits_left);
  }

  static constexpr uint8_t kAllBits = 0xFF;

  JpegFile& file_;
  uint8_t* coded_;
  Scan next_scan_;  // Holds the tables and the restart interval that are in force.
  const uint8_t* frame_components_ = nullptr;
  const uint8_t* quantization_[4] = {};
  uint8_t bits_left_[3][64] = {};  // Of each coefficient, that no scan has given yet.
  bool is_ycc_ = true;
};

}  // namespace

bool read_jpeg(const uint8_t* data, size_t size, Scratch<uint8_t>& scratch, JpegFile& file) {
  if (size >= kLargestFile) return false;
  return Parser(file, scratch.reserve(size + kScanPadding)).parse({data, size});
}

}  // namespace raydl
