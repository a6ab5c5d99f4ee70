// A model folder's tensors, whole and in memory.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "io/json.h"
#include "io/safetensors.h"
#include "support/folder.h"

namespace zerodrift::test {

using Tensors = std::map<std::string, std::pair<Shape, std::vector<float>>>;

inline Tensors read_all(const Path& folder) {
  const TensorFiles files(folder, "model");
  Tensors tensors;
  for (const auto& [name, entry] : files.entries()) {
    std::vector<float> values(element_count(entry.shape));
    files.read(name, 0, values);
    tensors[name] = {entry.shape, values};
  }
  return tensors;
}

inline void write_all(const Path& folder, const Tensors& tensors, int64_t shard_bytes = 1 << 30) {
  std::vector<TensorToWrite> list;
  for (const auto& entry : tensors) {
    list.push_back({entry.first, entry.second.first, false,
                    [&entry](const auto& emit) { emit(entry.second.second); }});
  }
  write_tensors(folder, "model", list, shard_bytes);
}

inline std::string safetensors_bytes(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + data;
}

// A tensor of any dtype, as its file has it.
struct RawTensor {
  std::string dtype;
  Shape shape;
  std::string bytes;

  bool operator==(const RawTensor&) const = default;
};

using RawTensors = std::map<std::string, RawTensor>;

inline RawTensor raw_floats(const Shape& shape, const std::vector<float>& values) {
  return {"F32", shape, {reinterpret_cast<const char*>(values.data()), 4 * values.size()}};
}

inline RawTensors read_raw(const Path& folder) {
  const TensorFiles files(folder, "model");
  RawTensors tensors;
  for (const auto& [name, entry] : files.entries()) {
    std::string bytes(entry.bytes, '\0');
    entry.file->read(entry.offset, std::as_writable_bytes(std::span(bytes)));
    tensors[name] = {entry.dtype, entry.shape, bytes};
  }
  return tensors;
}

inline void write_raw(const Path& folder, const RawTensors& tensors) {
  Json header = Json::object();
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    header[name] = {{"dtype", tensor.dtype},
                    {"shape", tensor.shape},
                    {"data_offsets", {data.size(), data.size() + tensor.bytes.size()}}};
    data += tensor.bytes;
  }
  put_file(folder / "model.safetensors", safetensors_bytes(header.dump(), data));
}

}  // namespace zerodrift::test
