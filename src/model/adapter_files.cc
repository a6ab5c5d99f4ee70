#include "model/adapter_files.h"

#include <algorithm>
#include <map>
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

// The tensor's name with our name for its module.
std::string unwrapped_tensor(const std::string& name) {
  if (!name.starts_with(kPrefix)) return name;
  return std::string(kPrefix) + unwrapped(name.substr(kPrefix.size()));
}

// PEFT's targets reach into a wrapper's vision tower as well. Training on text leaves the B of
// those adapters at zero, so they do nothing.
bool is_idle_vision_factor(const TensorFiles& files, const std::string& name) {
  const auto within = [&](const char* part) { return name.find(part) != std::string::npos; };
  if (!within(".visual.") && !within(".vision_tower.")) return false;
  if (!name.ends_with(kA) && !name.ends_with(kB)) return false;
  const std::string b = name.substr(0, name.size() - kB.size()) + std::string(kB);
  if (!files.contains(b)) return false;
  bool idle = true;
  for_pieces(element_count(files.entries().at(b).shape), [&](Range range, std::span<float> values) {
    files.read(b, range.begin, values);
    idle = idle && std::ranges::all_of(values, [](float value) { return value == 0; });
  });
  return idle;
}

// The names in the files of the tensors that matter, by their unwrapped names.
std::map<std::string, std::string> names_in(const TensorFiles& files) {
  std::map<std::string, std::string> names;
  for (const auto& [name, entry] : files.entries()) {
    if (is_idle_vision_factor(files, name)) continue;
    if (const auto [other, added] = names.emplace(unwrapped_tensor(name), name); !added) {
      fail("{}: {} and {} are one tensor", files.folder().string(), other->second, name);
    }
  }
  return names;
}

std::vector<float> whole(const Model& model, const Storage::Source& source, ParameterId id) {
  std::vector<float> values(model.parameters()[id].size());
  source(id, 0, values);
  return values;
}

}  // namespace

std::string peft_name(const Model& model, const std::string& module) {
  return model.spec().peft.decoder + module.substr(module.find('.') + 1);
}

std::vector<StoredTensor> adapter_tensors(const Model& model) {
  const Parameters& parameters = model.parameters();
  std::vector<StoredTensor> tensors;
  for (const Adapter& adapter : model.adapters().all()) {
    const std::string name =
        std::string(kPrefix) + peft_name(model, wrapper_of(adapter, model.adapters().all()));
    const int64_t copies = std::max<int64_t>(adapter.experts, 1);
    const int64_t rank = parameters[adapter.a].rows;
    const int64_t inputs = parameters[adapter.a].cols;
    const int64_t ranks = copies * rank;
    const int64_t width = parameters[adapter.b.front()].rows;
    const int64_t outputs = std::ssize(adapter.b);
    // B's rows are in the order of the outputs of transformers' tensor.
    const bool in_turn =
        model.spec().weight_maps.front().interleaves(parameters[adapter.weights[0]]);
    // A is [experts, rank, inputs], but B is [outputs, rank, experts].
    StoredTensor a{name + std::string(kA), {ranks, inputs}};
    StoredTensor b{name + std::string(kB), {outputs * width, ranks}};
    for (ParameterId expert = 0; expert < copies; ++expert) {
      a.parts.push_back({adapter.a + expert, rank, inputs, expert * rank * inputs});
      for (int64_t i = 0; i < outputs; ++i) {
        const int64_t first_row = in_turn ? i : i * width;
        b.parts.push_back({adapter.b[i] + expert, width, rank, first_row * ranks + expert,
                           in_turn ? outputs * ranks : ranks, copies});
      }
    }
    tensors.insert(tensors.end(), {a, b});
  }
  return tensors;
}

std::vector<std::string> adapted_modules(const TensorFiles& files,
                                         const std::string& lone_expert_projection) {
  const std::map<std::string, std::string> names = names_in(files);
  std::vector<std::string> modules;
  for (const auto& [name, stored] : names) {
    if (!name.starts_with(kPrefix) || !name.ends_with(kA)) continue;
    const std::string wrapper = name.substr(0, name.size() - kA.size());
    std::string module = wrapper.substr(std::min(kPrefix.size(), wrapper.size()));
    if (module.ends_with(kInner)) {
      module.replace(module.size() - kInner.size(), kInner.size(), ".gate_up_proj");
    } else if (module.ends_with(".experts")) {
      const bool outer = names.contains(fmt::format("{}{}{}", wrapper, kInner, kA));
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
  std::map<std::string, std::string> unclaimed = names_in(files);
  std::vector<std::string> names;  // like `tensors`
  for (const StoredTensor& tensor : tensors) {
    const auto found = unclaimed.extract(unwrapped_tensor(tensor.name));
    if (!found) fail("{}: the tensor {} is missing", folder.string(), tensor.name);
    const std::string& name = names.emplace_back(found.mapped());
    check_shape(files, name, files.entries().at(name).shape, tensor.shape,
                "adapter_config.json with its base");
  }
  if (!unclaimed.empty()) {
    fail("{}: the tensor {} is not part of a plain LoRA adapter", folder.string(),
         unclaimed.begin()->second);
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    std::vector<float> values(element_count(tensors[i].shape));
    files.read(names[i], 0, values);
    check_finite(files, names[i], values);
    tensors[i].split(values, sink);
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
