// A model folder's tensors, whole and in memory.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "io/safetensors.h"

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

}  // namespace zerodrift::test
