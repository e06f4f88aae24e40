// Reads features from many `Example` messages at once. Its twin is `Parser` in
// formats/tfrecord/proto.py, which gets whatever is not encoded as TensorFlow's writers do it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace raydl {

using Bytes = std::string_view;

// One feature's values in all the records, end to end.
struct Feature {
  enum Kind { kUnknown, kBytes, kFloat, kInt64 };  // The field numbers of the message `Feature`.

  std::string name;
  Kind kind = kUnknown;
  std::vector<Bytes> strings;  // They point into the records.
  std::string numbers;         // The bytes of float32 or int64 values.
  std::vector<int64_t> ends;   // For each record, the count of values up to its last.
};

// Fills the named features. Returns false unless every record is regular and has each of them once,
// always with the same kind.
bool read_examples(const std::vector<Bytes>& records, std::vector<Feature>& features);

}  // namespace raydl
