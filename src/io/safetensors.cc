#include "io/safetensors.h"

#include <algorithm>
#include <cstring>
#include <list>
#include <set>

#include "base/check.h"
#include "base/integers.h"
#include "base/progress.h"
#include "base/scalar_math.h"
#include "base/text.h"
#include "io/json.h"
#include "tensor/host_values.h"

namespace zerodrift {
namespace {

namespace fs = std::filesystem;

// The format's own limit.
constexpr int64_t kMaxHeaderBytes = 100'000'000;

// 0 for a type that we at most copy.
int64_t element_bytes(const std::string& dtype) {
  if (dtype == "F32") return 4;
  if (dtype == "BF16" || dtype == "F16") return 2;
  return dtype == "F8_E4M3" || dtype == "F8_E8M0" || dtype == "U8" ? 1 : 0;
}

bool is_sizes(const Json& value) {
  return value.is_array() && std::all_of(value.begin(), value.end(), [](const Json& size) {
           return size.is_number_unsigned() && size.get<uint64_t>() < uint64_t{1} << 56;
         });
}

bool is_entry(const Json& info) {
  return info.is_object() && info.value("dtype", Json()).is_string() &&
         is_sizes(info.value("shape", Json())) && is_sizes(info.value("data_offsets", Json())) &&
         info["data_offsets"].size() == 2;
}

// Returns the header, and where the data begin.
std::pair<Json, int64_t> read_header(const File& file) {
  const std::string path = file.path().string();
  uint64_t length = 0;
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (std::memcmp(&length, "version ", sizeof(length)) == 0) {
    fail("{} is a Git LFS pointer, not the weights; run `git lfs pull`", path);
  }
  if (length > kMaxHeaderBytes) {
    fail("{} is not a safetensors file: its header would pass the limit of 100 MB", path);
  }
  const auto start = static_cast<int64_t>(sizeof(length) + length);
  if (start > file.size()) fail("{} is cut short: it ends inside its header", path);
  std::string text(length, '\0');
  file.read(sizeof(length), std::as_writable_bytes(std::span(text)));
  return {parse_json(text, "the header of " + path), start};
}

int64_t byte_count(const TensorToWrite& tensor) {
  if (tensor.original != nullptr) return tensor.original->bytes;
  return element_count(tensor.shape) * (tensor.bfloat16 ? 2 : 4);
}

std::string dtype_of(const TensorToWrite& tensor) {
  if (tensor.original != nullptr) return tensor.original->dtype;
  return tensor.bfloat16 ? "BF16" : "F32";
}

// Calls body(offset, bytes) on each piece of a tensor's bytes.
void for_bytes(const TensorFiles::Entry& entry,
               const std::function<void(int64_t, std::span<const std::byte>)>& body) {
  std::vector<std::byte> bytes;
  for (int64_t done = 0; done < entry.bytes; done += std::ssize(bytes)) {
    bytes.resize(std::min(4 * kMiB, entry.bytes - done));
    entry.file->read(entry.offset + done, bytes);
    body(done, bytes);
  }
}

void write_data(File& file, const TensorToWrite& tensor) {
  if (tensor.original != nullptr) {
    return for_bytes(*tensor.original, [&](int64_t, auto bytes) { file.write(bytes); });
  }
  std::vector<uint16_t> narrow;
  int64_t written = 0;
  tensor.produce([&](std::span<const float> values) {
    written += std::ssize(values);
    if (!tensor.bfloat16) return file.write(std::as_bytes(values));
    narrow.resize(values.size());
    std::transform(values.begin(), values.end(), narrow.begin(), math::to_bfloat16);
    file.write(std::as_bytes(std::span(narrow)));
  });
  ZD_CHECK(written == element_count(tensor.shape));
}

std::string index_text(const TensorIndex& index) {
  Json files = Json::object();
  int64_t total = 0;
  for (const auto& [tensor, file, bytes] : index) {
    files[tensor] = file;
    total += bytes;
  }
  return Json{{"metadata", {{"total_size", total}}}, {"weight_map", files}}.dump(2);
}

// NAME-00001-of-00002.safetensors, with five digits or more.
bool is_shard_name(std::string_view file, const std::string& name) {
  const auto take = [&](std::string_view text) {
    if (!file.starts_with(text)) return false;
    file.remove_prefix(text.size());
    return true;
  };
  const auto take_number = [&] {
    const size_t digits = std::min(file.find_first_not_of("0123456789"), file.size());
    file.remove_prefix(digits);
    return digits >= 5;
  };
  return take(name + "-") && take_number() && take("-of-") && take_number() &&
         file == ".safetensors";
}

void write_shard(File& file, std::span<const TensorToWrite> tensors) {
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  int64_t offset = 0;
  for (const TensorToWrite& tensor : tensors) {
    header[tensor.name] = {{"dtype", dtype_of(tensor)},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + byte_count(tensor)}}};
    offset += byte_count(tensor);
  }
  std::string text = header.dump();
  text.resize(round_up(std::ssize(text), 8), ' ');
  const uint64_t length = text.size();
  file.write(std::as_bytes(std::span(&length, 1)));
  file.write(text);

  Activity writing("writing", std::ssize(tensors), "tensors");
  for (const TensorToWrite& tensor : tensors) {
    write_data(file, tensor);
    writing.advance();
  }
}

}  // namespace

void for_pieces(int64_t size, const std::function<void(Range, std::span<float>)>& body) {
  std::vector<float> buffer(std::min(size, kPieceElements));
  for (int64_t i = 0; i * kPieceElements < size; ++i) {
    const Range range = piece(i, kPieceElements, size);
    body(range, std::span(buffer).first(range.size()));
  }
}

int64_t element_count(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(count, size, &count) || count >= int64_t{1} << 56) return -1;
  }
  return count;
}

TensorFiles::TensorFiles(const Path& folder, const std::string& name) : folder_(folder) {
  const Path single = folder / (name + ".safetensors");
  const Path index = folder / (name + ".safetensors.index.json");
  if (fs::exists(single)) {
    add_file(single);
    return;
  }
  if (!fs::exists(index)) {
    const bool pickled = fs::exists(folder / "pytorch_model.bin") ||
                         fs::exists(folder / "pytorch_model.bin.index.json");
    fail("{} is missing{}", single.string(),
         pickled ? "; only safetensors are read, so save the model again with transformers" : "");
  }
  const Json map = read_json(index).value("weight_map", Json());
  if (!map.is_object() || !std::all_of(map.begin(), map.end(), std::mem_fn(&Json::is_string))) {
    fail("{} has no weight_map from tensor names to files", index.string());
  }
  for (const std::string& file : std::set<std::string>(map.begin(), map.end())) {
    if (Path(file).has_parent_path())
      fail("{} names '{}' outside its folder", index.string(), file);
    add_file(folder / file);
  }
  for (const auto& [tensor, file] : map.items()) {
    if (!contains(tensor)) {
      fail("{} lists the tensor {} in {}, which does not hold it", index.string(), tensor,
           file.get<std::string>());
    }
  }
}

void TensorFiles::add_file(const Path& path) {
  const auto file = std::make_shared<const File>(path, File::Mode::kRead);
  const auto [header, start] = read_header(*file);
  std::vector<std::pair<int64_t, int64_t>> extents;
  for (const auto& [name, info] : header.items()) {
    if (name == "__metadata__") continue;
    if (!is_entry(info)) fail("{}: the header's entry for {} is malformed", path.string(), name);
    const Range bytes{info["data_offsets"][0], info["data_offsets"][1]};
    const Entry entry{file, info["dtype"], info["shape"].get<Shape>(), start + bytes.begin,
                      bytes.size()};
    const int64_t width = element_bytes(entry.dtype);
    if (bytes.size() < 0 || (width != 0 && bytes.size() != element_count(entry.shape) * width)) {
      fail("{}: the tensor {} is {} {} but has {} bytes", path.string(), name, entry.dtype,
           format_shape(entry.shape), bytes.size());
    }
    if (start + bytes.end > file->size()) {
      fail("{} is cut short: it has {} bytes, and the tensor {} ends at byte {}", path.string(),
           file->size(), name, start + bytes.end);
    }
    if (!entries_.emplace(name, entry).second) {
      fail("the tensor {} is in both {} and {}", name, entries_[name].file->path().string(),
           path.string());
    }
    extents.emplace_back(bytes.begin, bytes.end);
  }
  std::sort(extents.begin(), extents.end());
  for (size_t i = 1; i < extents.size(); ++i) {
    if (extents[i].first < extents[i - 1].second) {
      fail("{}: two tensors overlap at byte {}", path.string(), start + extents[i].first);
    }
  }
}

void TensorFiles::read(const std::string& name, int64_t first, std::span<float> out) const {
  const Entry& entry = entries_.at(name);
  const int64_t width = element_bytes(entry.dtype);
  if (width < 2) {
    fail("{}: the tensor {} is {}; only F32, BF16 and F16 are supported",
         entry.file->path().string(), name, entry.dtype);
  }
  ZD_CHECK(first + std::ssize(out) <= element_count(entry.shape));
  if (width == 4) return entry.file->read(entry.offset + 4 * first, std::as_writable_bytes(out));
  constexpr int64_t kCached = 32768;
  std::vector<uint16_t> buffer(std::min(kCached, std::ssize(out)));
  for (int64_t done = 0; done < std::ssize(out); done += kCached) {
    const auto narrow = std::span(buffer).first(std::min(kCached, std::ssize(out) - done));
    entry.file->read(entry.offset + 2 * (first + done), std::as_writable_bytes(narrow));
    if (entry.dtype == "BF16") {
      widen_bfloat16(narrow, out.subspan(done));
    } else {
      std::ranges::transform(narrow, &out[done], math::from_float16);
    }
  }
}

bool same_tensor(const TensorFiles& files, const std::string& name, const TensorFiles& other_files,
                 const std::string& other_name) {
  const TensorFiles::Entry& entry = files.entries().at(name);
  if (!other_files.contains(other_name)) return false;
  const TensorFiles::Entry& other = other_files.entries().at(other_name);
  if (other.shape != entry.shape) return false;
  bool same = true;
  if (other.dtype == entry.dtype) {  // which may be one that cannot be widened
    if (other.bytes != entry.bytes) return false;
    for_bytes(entry, [&](int64_t offset, std::span<const std::byte> bytes) {
      std::vector<std::byte> others(bytes.size());
      other.file->read(other.offset + offset, others);
      same = same && std::memcmp(bytes.data(), others.data(), bytes.size()) == 0;
    });
    return same;
  }
  for_pieces(element_count(entry.shape), [&](Range range, std::span<float> values) {
    if (!same) return;
    std::vector<float> others(values.size());
    files.read(name, range.begin, values);
    other_files.read(other_name, range.begin, others);
    same = std::ranges::equal(std::as_bytes(values), std::as_bytes(std::span(others)));
  });
  return same;
}

void write_tensor_index(const Path& folder, const std::string& name, const TensorIndex& index) {
  write_file(folder / (name + ".safetensors.index.json"), index_text(index));
}

TensorIndex write_tensors(const Path& folder, const std::string& name,
                          std::span<const TensorToWrite> tensors, int64_t shard_bytes) {
  std::vector<Range> shards = {{0, 0}};
  int64_t held = 0;
  for (const TensorToWrite& tensor : tensors) {
    if (held > 0 && held + byte_count(tensor) > shard_bytes) {
      shards.push_back({shards.back().end, shards.back().end});
      held = 0;
    }
    ++shards.back().end;
    held += byte_count(tensor);
  }

  // Shards take names that no earlier save has, so the last rename alone replaces that save.
  const auto shard_name = [&](size_t i, int digits) {
    return fmt::format("{0}-{1:0{3}}-of-{2:0{3}}.safetensors", name, i + 1, shards.size(), digits);
  };
  int digits = 5;
  for (size_t i = 0; i < shards.size();) {
    const bool taken = fs::exists(folder / shard_name(i, digits));
    digits += taken ? 1 : 0;
    i = taken ? 0 : i + 1;
  }
  std::list<StagedFile> staged;
  std::set<std::string> written;
  const auto stage = [&](const std::string& file) -> File& {
    written.insert(file);
    return staged.emplace_back(folder / file).file();
  };
  TensorIndex index;
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string file = shards.size() == 1 ? name + ".safetensors" : shard_name(i, digits);
    const auto shard = tensors.subspan(shards[i].begin, shards[i].size());
    write_shard(stage(file), shard);
    for (const TensorToWrite& tensor : shard)
      index.push_back({tensor.name, file, byte_count(tensor)});
  }
  if (shards.size() > 1) stage(name + ".safetensors.index.json").write(index_text(index));
  for (StagedFile& file : staged) file.commit();

  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string file = entry.path().filename().string();
    const bool ours = file == name + ".safetensors" || file == name + ".safetensors.index.json" ||
                      is_shard_name(file, name);
    if (ours && !written.contains(file)) fs::remove(entry.path());
  }
  return index;
}

}  // namespace zerodrift
