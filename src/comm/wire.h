// Values to bytes and back, between ranks that run the same build. Numbers, vectors, strings and
// plain structs of those need no code of their own.
#pragma once

#include <cstddef>
#include <cstring>
#include <ranges>
#include <span>
#include <tuple>
#include <type_traits>
#include <vector>

#include "base/check.h"

namespace zerodrift {

using Bytes = std::vector<std::byte>;

namespace wire {

// It can be copied byte by byte.
template <class T>
concept Plain = std::is_trivially_copyable_v<T> && !std::ranges::view<T>;

// References to the members of an aggregate. It has as many as it accepts initialisers.
template <class Aggregate>
auto members(Aggregate& value) {
  using T = std::remove_const_t<Aggregate>;
  if constexpr (requires { T{{}, {}, {}, {}, {}, {}, {}, {}, {}}; }) {
    auto& [a, b, c, d, e, f, g, h, i] = value;
    return std::tie(a, b, c, d, e, f, g, h, i);
  } else if constexpr (requires { T{{}, {}, {}, {}, {}, {}, {}, {}}; }) {
    auto& [a, b, c, d, e, f, g, h] = value;
    return std::tie(a, b, c, d, e, f, g, h);
  } else if constexpr (requires { T{{}, {}, {}, {}, {}, {}, {}}; }) {
    auto& [a, b, c, d, e, f, g] = value;
    return std::tie(a, b, c, d, e, f, g);
  } else if constexpr (requires { T{{}, {}, {}, {}, {}, {}}; }) {
    auto& [a, b, c, d, e, f] = value;
    return std::tie(a, b, c, d, e, f);
  } else if constexpr (requires { T{{}, {}, {}, {}, {}}; }) {
    auto& [a, b, c, d, e] = value;
    return std::tie(a, b, c, d, e);
  } else if constexpr (requires { T{{}, {}, {}, {}}; }) {
    auto& [a, b, c, d] = value;
    return std::tie(a, b, c, d);
  } else if constexpr (requires { T{{}, {}, {}}; }) {
    auto& [a, b, c] = value;
    return std::tie(a, b, c);
  } else if constexpr (requires { T{{}, {}}; }) {
    auto& [a, b] = value;
    return std::tie(a, b);
  } else {
    auto& [a] = value;
    return std::tie(a);
  }
}

template <class T>
void put(Bytes& out, const T& value) {
  if constexpr (Plain<T>) {
    const auto bytes = std::as_bytes(std::span(&value, 1));
    out.insert(out.end(), bytes.begin(), bytes.end());
  } else if constexpr (std::ranges::range<T>) {
    put(out, std::size(value));
    if constexpr (Plain<std::ranges::range_value_t<T>>) {
      const auto bytes = std::as_bytes(std::span(value));
      out.insert(out.end(), bytes.begin(), bytes.end());
    } else {
      for (const auto& item : value) put(out, item);
    }
  } else {
    std::apply([&](const auto&... member) { (put(out, member), ...); }, members(value));
  }
}

inline void take_bytes(std::span<const std::byte>& in, std::span<std::byte> out) {
  ZD_CHECK(out.size() <= in.size());
  if (!out.empty()) std::memcpy(out.data(), in.data(), out.size());
  in = in.subspan(out.size());
}

template <class T>
void take(std::span<const std::byte>& in, T& value) {
  if constexpr (Plain<T>) {
    take_bytes(in, std::as_writable_bytes(std::span(&value, 1)));
  } else if constexpr (std::ranges::range<T>) {
    size_t size = 0;
    take(in, size);
    ZD_CHECK(size <= in.size());
    value.resize(size);
    if constexpr (Plain<std::ranges::range_value_t<T>>) {
      take_bytes(in, std::as_writable_bytes(std::span(value)));
    } else {
      for (auto& item : value) take(in, item);
    }
  } else {
    std::apply([&](auto&... member) { (take(in, member), ...); }, members(value));
  }
}

}  // namespace wire

template <class... T>
Bytes encode(const T&... values) {
  Bytes bytes;
  (wire::put(bytes, values), ...);
  return bytes;
}

// One value, or a tuple of several.
template <class... T>
auto decode(std::span<const std::byte> bytes) {
  std::tuple<T...> values;
  std::apply([&](T&... value) { (wire::take(bytes, value), ...); }, values);
  ZD_CHECK(bytes.empty());
  if constexpr (sizeof...(T) == 1) {
    return std::get<0>(std::move(values));
  } else {
    return values;
  }
}

}  // namespace zerodrift
