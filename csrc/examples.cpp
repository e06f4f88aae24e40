#include "examples.h"

#include <algorithm>

namespace raydl {
namespace {

// Each `take` removes something from the front of `rest`, or returns false if it is not there.

bool take_varint(Bytes& rest, size_t most_bytes, uint64_t& value) {
  value = 0;
  for (size_t n = 0; n < std::min(rest.size(), most_bytes); ++n) {
    const uint8_t byte = rest[n];
    if (n == 9 && byte > 1) return false;  // It has more than 64 bits.
    value |= uint64_t(byte & 0x7F) << (7 * n);
    if (byte < 0x80) {
      rest.remove_prefix(n + 1);
      return true;
    }
  }
  return false;
}

// Every field of these messages has a length.
bool take_field(Bytes& rest, int number, Bytes& content) {
  if (rest.empty() || rest[0] != (number << 3 | 2)) return false;
  rest.remove_prefix(1);
  uint64_t length;
  if (!take_varint(rest, 4, length) || length > rest.size()) return false;
  content = rest.substr(0, length);
  rest.remove_prefix(length);
  return true;
}

bool take_last_field(Bytes& rest, int number, Bytes& content) {
  return take_field(rest, number, content) && rest.empty();
}

// Appends the values of a `BytesList`, `FloatList` or `Int64List`.
bool append_list(Bytes list, Feature& to) {
  Bytes content;
  if (to.kind == Feature::kBytes) {
    while (!list.empty()) {
      if (!take_field(list, 1, content)) return false;
      to.strings.push_back(content);
    }
    to.ends.push_back(to.strings.size());
    return true;
  }

  if (!list.empty() && !take_last_field(list, 1, content)) return false;
  if (to.kind == Feature::kFloat) {
    if (content.size() % sizeof(float)) return false;
    to.numbers.append(content);
    to.ends.push_back(to.numbers.size() / sizeof(float));
    return true;
  }
  while (!content.empty()) {
    uint64_t value;
    if (!take_varint(content, 10, value)) return false;
    to.numbers.append(reinterpret_cast<const char*>(&value), sizeof(value));
  }
  to.ends.push_back(to.numbers.size() / sizeof(int64_t));
  return true;
}

bool append_feature(Bytes message, Feature& to) {
  const int kind = message.empty() ? 0 : uint8_t(message[0]) >> 3;
  if (kind < Feature::kBytes || kind > Feature::kInt64) return false;
  if (to.kind != Feature::kUnknown && to.kind != kind) return false;
  to.kind = Feature::Kind(kind);
  Bytes list;
  return take_last_field(message, kind, list) && append_list(list, to);
}

// Damage to a feature that nobody wants still makes its record a bad one.
bool is_sound(Bytes name, Bytes message, Feature& scratch) {
  scratch.kind = Feature::kUnknown;
  scratch.strings.clear();
  scratch.numbers.clear();
  scratch.ends.clear();
  const bool is_ascii = std::all_of(name.begin(), name.end(), [](uint8_t c) { return c < 0x80; });
  return is_ascii && (message.empty() || append_feature(message, scratch));
}

bool append_record(Bytes record, std::vector<Feature>& features, Feature& scratch) {
  Bytes entries;
  if (!take_last_field(record, 1, entries)) return false;
  while (!entries.empty()) {
    Bytes entry, name, message;
    if (!take_field(entries, 1, entry)) return false;
    if (!take_field(entry, 1, name) || !take_last_field(entry, 2, message)) return false;
    const auto wanted = std::find_if(features.begin(), features.end(),
                                     [&](const Feature& each) { return each.name == name; });
    if (wanted == features.end()) {
      if (!is_sound(name, message, scratch)) return false;
    } else if (!append_feature(message, *wanted)) {
      return false;
    }
  }
  return true;
}

}  // namespace

bool read_examples(const std::vector<Bytes>& records, std::vector<Feature>& features) {
  Feature scratch;
  for (size_t n = 0; n < records.size(); ++n) {
    if (!append_record(records[n], features, scratch)) return false;
    for (const Feature& feature : features) {
      if (feature.ends.size() != n + 1) return false;
    }
  }
  return true;
}

}  // namespace raydl
