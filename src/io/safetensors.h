// The safetensors format, streamed: no whole tensor is ever held or mapped.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/integers.h"
#include "io/files.h"

namespace zerodrift {

using Shape = std::vector<int64_t>;

int64_t element_count(const Shape& shape);

inline constexpr int64_t kPieceElements = int64_t{1} << 20;

// Calls body(range, buffer) on each piece of `size` elements, with a host buffer of its length.
void for_pieces(int64_t size, const std::function<void(Range, std::span<float>)>& body);

// The tensors of NAME.safetensors, or of the shards that NAME.safetensors.index.json lists.
// Opening checks every header against its file.
class TensorFiles {
 public:
  struct Entry {
    std::shared_ptr<const File> file;
    std::string dtype;  // such as "F32"
    Shape shape;
    int64_t offset = 0;
    int64_t bytes = 0;
  };

  TensorFiles(const Path& folder, const std::string& name);

  const Path& folder() const { return folder_; }
  const std::map<std::string, Entry>& entries() const { return entries_; }
  bool contains(const std::string& name) const { return entries_.contains(name); }

  // Reads elements from `first` on, widening BF16 and F16.
  void read(const std::string& name, int64_t first, std::span<float> out) const;

 private:
  void add_file(const Path& path);

  Path folder_;
  std::map<std::string, Entry> entries_;
};

// Whether two stored tensors have one shape and, once widened, the same bits.
bool same_tensor(const TensorFiles& files, const std::string& name, const TensorFiles& other_files,
                 const std::string& other_name);

struct TensorToWrite {
  std::string name;
  Shape shape;
  bool bfloat16 = false;
  // Passes the elements to its argument, in order and in pieces of any size.
  std::function<void(const std::function<void(std::span<const float>)>&)> produce;
  // If it is set, the tensor is a copy of this one, with its dtype and its bytes, and nothing is
  // produced.
  const TensorFiles::Entry* original = nullptr;
};

struct TensorIndexEntry {
  std::string tensor;
  std::string file;
  int64_t bytes = 0;
};

using TensorIndex = std::vector<TensorIndexEntry>;

// Makes the files that several writers wrote one set under `name`.
void write_tensor_index(const Path& folder, const std::string& name, const TensorIndex& index);

// Writes NAME.safetensors, or shards and an index when the tensors pass `shard_bytes`, and removes
// the files of an earlier save under that name.
TensorIndex write_tensors(const Path& folder, const std::string& name,
                          std::span<const TensorToWrite> tensors,
                          int64_t shard_bytes = 5'000'000'000);

}  // namespace zerodrift
