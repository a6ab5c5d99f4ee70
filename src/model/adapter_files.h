// A model's adapters as PEFT stores them: adapter_model.safetensors.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "model/storage.h"

namespace zerodrift {

inline constexpr const char* kAdapterWeights = "adapter_model";

// What PEFT calls a module of the decoder. Under a wrapper, that is its name in the class that TRL
// trains, which vLLM reads too.
std::string peft_name(const Model& model, const std::string& module);

// Empty for a model without adapters.
std::vector<StoredTensor> adapter_tensors(const Model& model);

// The modules that the files hold adapters for. PEFT's names do not tell which of the routed
// experts' projections a lone adapter belongs to, so `lone_expert_projection` does.
std::vector<std::string> adapted_modules(const TensorFiles& files,
                                         const std::string& lone_expert_projection);

// Passes each adapter parameter's values to `sink`. Throws InputError, naming it, for a tensor
// that is missing, extra, misshapen or not finite.
void read_adapter_weights(const Model& model, const Path& folder,
                          const std::function<void(ParameterId, std::span<const float>)>& sink);

void write_adapter_weights(const Model& model, const Path& folder, const Storage::Source& source,
                           bool bfloat16);

// `source`, with scale * B A added to each adapted weight.
Storage::Source with_adapters_merged(const Model& model, Storage::Source source);

}  // namespace zerodrift
