// Plain data between Python and C++. The caller holds the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>

#include <memory>
#include <utility>

#include "base/check.h"
#include "io/json.h"
#include "io/options_json.h"
#include "io/safetensors.h"
#include "zerodrift/rollout.h"

namespace zerodrift::bindings {

namespace nb = nanobind;

// Lone surrogates, which UTF-8 cannot hold, become "?".
inline std::string to_text(nb::handle value) {
  const auto bytes = nb::cast<nb::bytes>(nb::str(value).attr("encode")("utf-8", "replace"));
  return {bytes.c_str(), bytes.size()};
}

// What JSON has no form for becomes its str().
inline Json to_json(nb::handle value, int depth = 0) {
  if (depth > 100) fail("a value nests more than 100 levels deep");
  if (value.is_none()) return nullptr;
  if (nb::isinstance<nb::bool_>(value)) return nb::cast<bool>(value);
  if (nb::isinstance<nb::int_>(value)) {
    int64_t integer = 0;
    return nb::try_cast(value, integer) ? Json(integer) : Json(to_text(value));
  }
  if (nb::isinstance<nb::float_>(value)) return nb::cast<double>(value);
  if (nb::isinstance<nb::list>(value) || nb::isinstance<nb::tuple>(value)) {
    Json items = Json::array();
    for (const nb::handle item : value) items.push_back(to_json(item, depth + 1));
    return items;
  }
  if (nb::hasattr(value, "items")) {
    Json fields = Json::object();
    for (const nb::handle item : value.attr("items")())
      fields[to_text(item[0])] = to_json(item[1], depth + 1);
    return fields;
  }
  if (nb::hasattr(value, "tolist")) return to_json(value.attr("tolist")(), depth + 1);
  return to_text(value);
}

inline nb::object to_python(const Json& value) {
  if (value.is_boolean()) return nb::bool_(value.get<bool>());
  if (value.is_number_integer()) return nb::int_(value.get<int64_t>());
  if (value.is_number()) return nb::float_(value.get<double>());
  if (value.is_string()) return nb::cast(value.get<std::string>());
  if (value.is_array()) {
    nb::list items;
    for (const Json& item : value) items.append(to_python(item));
    return items;
  }
  if (value.is_object()) {
    nb::dict fields;
    for (const auto& [key, item] : value.items()) fields[nb::cast(key)] = to_python(item);
    return fields;
  }
  return nb::none();
}

inline Options to_options(nb::handle mapping) { return options_from_json(to_json(mapping)); }

// From pairs of ids and of bytes, each of which is 1 for a label.
inline std::vector<Example> to_examples(nb::handle pairs) {
  std::vector<Example> examples;
  for (const nb::handle pair : pairs) {
    const auto ids = nb::cast<nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig>>(pair[0]);
    const auto labels = nb::cast<nb::bytes>(pair[1]);
    examples.push_back({Tokens(ids.data(), ids.data() + ids.size()),
                        std::vector<bool>(labels.c_str(), labels.c_str() + labels.size())});
  }
  return examples;
}

template <class Body>
auto without_gil(const Body& body) {
  const nb::gil_scoped_release released;
  return body();
}

template <class T>
nb::object to_array(const Shape& dimensions, std::vector<T> elements) {
  auto* values = new std::vector<T>(std::move(elements));
  const nb::capsule owner(values,
                          [](void* held) noexcept { delete static_cast<std::vector<T>*>(held); });
  const std::vector<size_t> shape(dimensions.begin(), dimensions.end());
  return nb::cast(nb::ndarray<nb::numpy, T>(values->data(), shape.size(), shape.data(), owner));
}

}  // namespace zerodrift::bindings
