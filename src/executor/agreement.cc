#include "executor/agreement.h"

#include "io/options_json.h"
#include "kernels/contract.h"

namespace zerodrift {

void check_ranks_agree(const ProcessGroup& all, const Options& options,
                       const std::string& data_digest) {
  Json shared = result_options(options);
  const Json every = options_to_json(options);
  for (const char* name : {"sampler_ranks", "expert_parallel", "sampler_expert_parallel"}) {
    shared[name] = every[name];
  }
  const std::vector<Bytes> answers = all.all_gather(encode(json_line(shared), data_digest));
  const auto [first_text, first_data] = decode<std::string, std::string>(answers[0]);
  const Json first = Json::parse(first_text);
  for (size_t rank = 1; rank < answers.size(); ++rank) {
    const auto [text, data] = decode<std::string, std::string>(answers[rank]);
    const Json other = Json::parse(text);
    for (const auto& [name, value] : first.items()) {
      if (other.value(name, Json()) == value) continue;
      fail("the ranks' options differ: {} is {} on rank 0 and {} on rank {}", name,
           json_line(value), json_line(other.value(name, Json())), rank);
    }
    if (data != first_data) {
      fail(
          "the dataset, its tokenisation or the reward functions differ between rank 0 and rank {}",
          rank);
    }
  }
}

void check_models_agree(const ProcessGroup& all, const Model& model) {
  const Bytes own = encode(json_line(parse_json(model.config_text(), "config.json")),
                           model.spec().eos_tokens, model.parameters().size(), kNumericsVersion);
  const std::vector<Bytes> answers = all.all_gather(own);
  for (size_t rank = 1; rank < answers.size(); ++rank) {
    if (answers[rank] == answers[0]) continue;
    fail(
        "the model differs between ranks: rank {} has another config.json, generation_config.json, "
        "adapter or version of zerodrift than rank 0",
        rank);
  }
}

void check_arithmetics_agree(const ProcessGroup& all, const std::string& arithmetic) {
  const std::vector<Bytes> answers = all.all_gather(encode(arithmetic));
  for (size_t rank = 1; rank < answers.size(); ++rank) {
    if (answers[rank] == answers[0]) continue;
    fail("the ranks' GPUs differ: the native arithmetic is {} on rank 0 and {} on rank {}",
         decode<std::string>(answers[0]), decode<std::string>(answers[rank]), rank);
  }
}

WorkLimits common_limits(const ProcessGroup& all, const RankLayout& layout, const WorkLimits& own,
                         int64_t own_bytes) {
  const std::vector<Bytes> answers = all.all_gather(encode(own, own_bytes));
  if (!layout.learns(all.position())) return own;
  auto best = decode<WorkLimits, int64_t>(answers[0]);
  for (int64_t rank = 1; rank < layout.learners().end; ++rank) {
    const auto other = decode<WorkLimits, int64_t>(answers[rank]);
    if (std::get<1>(other) < std::get<1>(best)) best = other;
  }
  // How many sequences run at once is each rank's own affair, and depends on its own memory.
  WorkLimits limits = std::get<0>(best);
  limits.running_sequences = own.running_sequences;
  limits.kv_pages = own.kv_pages;
  limits.parked_sequences = own.parked_sequences;
  return limits;
}

}  // namespace zerodrift
