#include <algorithm>
#include <cmath>

#include "api/engine.h"
#include "api/inspect.h"
#include "sources/training_data.h"

namespace zerodrift {
namespace {

Json describe_step(const StepEstimate& step, const StepAssumptions& assumed) {
  Json traffic;
  for (const auto& [kind, inside_hosts, between_hosts, seconds] : step.traffic) {
    traffic[kind] = {{"bytes_inside_hosts", std::round(inside_hosts)},
                     {"bytes_between_hosts", std::round(between_hosts)},
                     {"seconds", seconds}};
  }
  return {{"assumed",
           {{"step_tokens", step.tokens},
            {"ranks_per_host", assumed.ranks_per_host},
            {"host_gb_per_s", assumed.host_gb_per_s},
            {"network_gb_per_s", assumed.network_gb_per_s},
            {"tflops", assumed.tflops}}},
          {"packs", step.packs},
          {"traffic", traffic},
          {"compute_seconds", step.compute_seconds},
          {"seconds", step.seconds}};
}

}  // namespace

Json describe_plan(const Path& model_folder, const Options& given, int64_t prompt_length,
                   int64_t ranks, std::optional<int64_t> observation_length, bool agent,
                   const StepAssumptions& assumed) {
  const Options options = agent ? with_service(given) : given;
  if (ranks < 1 || ranks > 65536) fail("ranks is {}, but must be from 1 to 65536", ranks);
  const Engine engine(model_folder, options);
  check_training_options(options, engine.model);
  const RankLayout layout(engine.model, options, ranks);
  const Workload work = agent ? agent_workload(options)
                              : training_workload(options, prompt_length, observation_length);
  std::vector<MemoryPlan> plans;
  Json peaks = Json::array();
  for (int64_t rank = 0; rank < ranks; ++rank) {
    peaks.push_back(
        plans.emplace_back(engine.planner.training(options, work, layout, rank)).peak());
  }
  const auto largest = std::ranges::max_element(plans, {}, &MemoryPlan::peak);
  const MemoryPlan& plan = *largest;
  // The choice of common_limits().
  const WorkLimits& learners =
      std::ranges::min_element(std::span(plans).first(layout.learners().size()), {},
                               &MemoryPlan::activations)
          ->limits;
  const WorkLimits& sampler =
      (layout.samples(largest - plans.begin()) ? plan : plans.back()).limits;
  int64_t parameters = 0;
  int64_t trained = 0;
  int64_t slices = 0;
  for (const Parameter& parameter : engine.model.parameters()) {
    trained += parameter.trained ? parameter.size() : 0;
    if (parameter.adapter) continue;
    parameters += parameter.buffer ? 0 : parameter.size();
    slices += parameter.expert >= 0 ? 1 : 0;
  }
  Json described = {{"parameters", parameters},
                    {"trained_parameters", trained},
                    {"expert_slices", slices},
                    {"peak_bytes", plan.peak()},
                    {"largest_rank", largest - plans.begin()},
                    {"rank_peak_bytes", peaks},
                    {"tensor_bytes", plan.tensor_peak},
                    {"limit_bytes", plan.limit},
                    {"fits", plan.fits()},
                    {"parts", plan.parts},
                    {"choices",
                     {{"micro_batch_tokens", learners.chunk_rows},
                      {"recomputed_layers", engine.model.layers() - learners.taped_layers},
                      {"head_chunk_tokens", learners.head_rows},
                      {"max_running_sequences", sampler.running_sequences},
                      {"kv_cache_tokens", sampler.kv_pages * kPageSize}}}};
  if (ranks > 1) {
    described["choices"]["overlaps_gradients"] = learners.overlaps_gradients;
    described["step"] = describe_step(
        estimate_step(engine.model, options, layout, work, learners, assumed), assumed);
  }
  return described;
}

}  // namespace zerodrift
