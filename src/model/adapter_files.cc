#include "model/adapter_files.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "base/text.h"

namespace zerodrift {
namespace {

constexpr std::string_view kPrefix = "base_model.model.";
constexpr std::string_view kA = ".lora_A.weight";
constexpr std::string_view kB = ".lora_B.weight";
constexpr std::string_view kInner = ".base_layer";

// PEFT wraps the experts' module once for each adapted tensor, down_proj outermost, and names an
// adapter after its wrapper.
std::string wrapper_of(const Adapter& adapter, const std::vector<Adapter>& all) {
  if (adapter.experts == 0) return adapter.module;
  const std::string experts = adapter.module.substr(0, adapter.module.rfind('.'));
  const bool wrapped = std::any_of(all.begin(), all.end(), [&](const Adapter& other) {
    return &other != &adapter && other.module == experts + ".down_proj";
  });
  return wrapped ? experts + std::string(kInner) : experts;
}

std::vector<float> whole(const Model& model, const Storage::Source& source, ParameterId id) {
  std::vector<float> values(model.parameters()[id].size());
  source(id, 0, values);
  return values;
}

}  // namespace

std::vector<StoredTensor> adapter_tensors(const Model& model) {
  const Parameters& parameters = model.parameters();
  std::vector<StoredTensor> tensors;
  for (const Adapter& adapter : model.adapters().all()) {
    const std::string name = std::string(kPrefix) + wrapper_of(adapter, model.adapters().all());
    const int64_t copies = std::max<int64_t>(adapter.experts, 1);
    const int64_t rank = parameters[adapter.a].rows;
    const int64_t inputs = parameters[adapter.a].cols;
    const int64_t ranks = copies * rank;
    const int64_t width = parameters[adapter.b.front()].rows;
    // A is [experts, rank, inputs], but B is [outputs, rank, experts].
    StoredTensor a{name + std::string(kA), {ranks, inputs}};
    StoredTensor b{name + std::string(kB), {std::ssize(adapter.b) * width, ranks}};
    for (ParameterId expert = 0; expert < copies; ++expert) {
      a.parts.push_back({adapter.a + expert, rank, inputs, expert * rank * inputs});
      for (int64_t i = 0; i < std::ssize(adapter.b); ++i) {
        b.parts.push_back(
            {adapter.b[i] + expert, width, rank, i * width * ranks + expert, ranks, copies});
      }
    }
    tensors.insert(tensors.end(), {a, b});
  }
  return tensors;
}

std::vector<std::string> adapted_modules(const TensorFiles& files,
                                         const std::string& lone_expert_projection) {
  std::vector<std::string> modules;
  for (const auto& [name, entry] : files.entries()) {
    if (!name.starts_with(kPrefix) || !name.ends_with(kA)) continue;
    const std::string wrapper = name.substr(0, name.size() - kA.size());
    std::string module = wrapper.substr(std::min(kPrefix.size(), wrapper.size()));
    if (module.ends_with(kInner)) {
      module.replace(module.size() - kInner.size(), kInner.size(), ".gate_up_proj");
    } else if (module.ends_with(".experts")) {
      const bool outer = files.contains(fmt::format("{}{}{}", wrapper, kInner, kA));
      module += "." + (outer ? "down_proj" : lone_expert_projection);
    }
    modules.push_back(module);
  }
  if (modules.empty()) fail("{} holds no LoRA tensors", files.folder().string());
  return modules;
}

void read_adapter_weights(const Model& model, const Path& folder,
                          const std::function<void(ParameterId, std::span<const float>)>& sink) {
  const TensorFiles files(folder, kAdapterWeights);
  const std::vector<StoredTensor> tensors = adapter_tensors(model);
  std::set<std::string> expected;
  for (const StoredTensor& tensor : tensors) {
    expected.insert(tensor.name);
    tensor.check_in(files, "adapter_config.json with its base");
  }
  for (const auto& [name, entry] : files.entries()) {
    if (!expected.contains(name)) {
      fail("{}: the tensor {} is not part of a plain LoRA adapter", folder.string(), name);
    }
  }
  for (const StoredTensor& tensor : tensors) {
    std::vector<float> values(element_count(tensor.shape));
    read_finite(files, tensor.name, 0, values);
    tensor.split(values, sink);
  }
}

void write_adapter_weights(const Model& model, const Path& folder, const Storage::Source& source,
                           bool bfloat16) {
  std::vector<TensorToWrite> tensors;
  for (const StoredTensor& tensor : adapter_tensors(model)) {
    const auto produce = [tensor, &source](const auto& emit) {
      emit(tensor.join([&](ParameterId id, std::span<float> out) { source(id, 0, out); }));
    };
    tensors.push_back({tensor.name, tensor.shape, bfloat16, produce});
  }
  // PEFT reads no shards.
  write_tensors(folder, kAdapterWeights, tensors, INT64_MAX);
}

Storage::Source with_adapters_merged(const Model& model, Storage::Source source) {
  std::map<ParameterId, std::pair<ParameterId, ParameterId>> factors;  // A and B, by weight
  for (const Adapter& adapter : model.adapters().all()) {
    for (ParameterId expert = 0; expert < std::max<int64_t>(adapter.experts, 1); ++expert) {
      for (size_t i = 0; i < adapter.b.size(); ++i) {
        factors[adapter.weights[i] + expert] = {adapter.a + expert, adapter.b[i] + expert};
      }
    }
  }
  return [&model, factors, source = std::move(source)](ParameterId id, int64_t first,
                                                       std::span<float> out) {
    source(id, first, out);
    const auto found = factors.find(id);
    if (found == factors.end()) return;
    const std::vector<float> a = whole(model, source, found->second.first);
    const std::vector<float> b = whole(model, source, found->second.second);
    const int64_t cols = model.parameters()[id].cols;
    const int64_t rank = std::ssize(a) / cols;
    const float scale = model.adapters().spec().scale();
    std::vector<float> change;
    for (int64_t done = 0; done < std::ssize(out); done += std::ssize(change)) {
      const int64_t row = (first + done) / cols;
      const int64_t col = (first + done) % cols;
      change.assign(std::min(cols - col, std::ssize(out) - done), 0);
      for (int64_t r = 0; r < rank; ++r) {
        const float factor = b[row * rank + r];
        for (int64_t i = 0; i < std::ssize(change); ++i)
          change[i] += factor * a[r * cols + col + i];
      }
      for (int64_t i = 0; i < std::ssize(change); ++i) out[done + i] += scale * change[i];
    }
  };
}

}  // namespace zerodrift
