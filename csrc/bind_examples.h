// Gives Python the features that `read_examples` finds. `_native.pyi` describes the arguments.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "examples.h"
#include "image.h"

namespace raydl {

namespace nb = nanobind;

inline nb::object as_object(Bytes value, bool is_text) {
  PyObject* made = is_text ? PyUnicode_DecodeUTF8(value.data(), value.size(), nullptr)
                           : PyBytes_FromStringAndSize(value.data(), value.size());
  if (!made) throw nb::python_error();
  return nb::steal(made);
}

inline nb::object values_of(const Feature& feature, bool is_text) {
  if (feature.kind != Feature::kBytes) {
    return nb::bytearray(feature.numbers.data(), feature.numbers.size());
  }
  // Names and IDs repeat. Equal ones share an object, which Python then hashes only once.
  constexpr size_t kSlots = 1024;
  constexpr size_t kBytesHashed = 32;
  std::vector<std::pair<Bytes, nb::object>> recent(kSlots);
  nb::list values;
  for (const Bytes each : feature.strings) {
    auto& [value, object] = recent[std::hash<Bytes>()(each.substr(0, kBytesHashed)) % kSlots];
    if (!object.is_valid() || value != each) {
      value = each;
      object = as_object(each, is_text);
    }
    values.append(object);
  }
  return values;
}

inline nb::object read_features(const std::vector<nb::bytes>& given,
                                const std::vector<std::string>& names,
                                const std::vector<bool>& are_text) {
  require(names.size() == are_text.size(), "each name needs a flag");
  std::vector<Bytes> records;
  for (const nb::bytes& each : given) records.emplace_back(each.c_str(), each.size());
  std::vector<Feature> features(names.size());
  for (size_t n = 0; n < names.size(); ++n) features[n].name = names[n];

  bool is_regular;
  {
    nb::gil_scoped_release unlocked;
    is_regular = read_examples(records, features);
  }
  if (!is_regular) return nb::none();
  nb::list found;
  for (size_t n = 0; n < names.size(); ++n) {
    const Feature& feature = features[n];
    found.append(nb::make_tuple(int(feature.kind), values_of(feature, are_text[n]), feature.ends));
  }
  return found;
}

}  // namespace raydl
