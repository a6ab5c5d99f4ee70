#include "api/engine.h"

#include "base/machine.h"
#include "base/text.h"
#include "executor/agreement.h"
#include "io/options_json.h"
#include "kernels/mma.h"
#include "model/adapter_config.h"

namespace zerodrift {
namespace {

// Checked, and with `native` replaced by what it stands for, which is then what a run records.
Options settled(Options options) {
  check_options(options);
  if (options.arithmetic != "portable" && options.dtype != "bfloat16") {
    fail("arithmetic '{}' multiplies in BF16, so it needs dtype bfloat16, not {}",
         options.arithmetic, options.dtype);
  }
  if (options.arithmetic != "native") return options;
  if (options.device != "cuda") {
    fail(
        "arithmetic 'native' is a GPU's own, but device is '{}'; name the one to emulate, hopper "
        "or ampere (a run's is in its run.json)",
        options.device);
  }
  options.arithmetic = name_of(native_arithmetic());
  return options;
}

int threads_for(const Options& options, int processes) {
  return static_cast<int>(options.threads.value_or(usable_cpus("/", processes)));
}

std::shared_ptr<Device> device_for(const Options& options, int processes) {
  return make_device(options.device, threads_for(options, processes),
                     arithmetic_of(options.arithmetic));
}

}  // namespace

Engine::Engine(Path model_folder, Options given, std::shared_ptr<Communicator> ranks)
    : folder(std::move(model_folder)),
      options(settled(std::move(given))),
      communicator(std::move(ranks)),
      device(device_for(options, communicator->local_size())),
      model(read_model(folder, options)),
      planner(model, *device, options, weights_folder(), communicator->local_size()) {
  // A run records what is done, so that a resume takes any way of asking for the same.
  options.quantize_base.reset();
  if (model.quantizes_base()) options.quantize_base = "nf4";
}

Engine& Engine::of(const Policy& policy) { return *policy.state_; }

void Engine::plan_inference() {
  layout.emplace(model);
  plan = planner.loading();
  if (options.serve_port) {
    plan.check();
    plan = planner.serving(options);
    plan.check(service_advice());
  }
  plan.enforce(*device);
}

void Engine::plan_training(const Workload& work) {
  trains = true;
  layout.emplace(model, options, communicator->size());
  plan = planner.training(options, work, *layout, communicator->rank());
  if (!plan.fits()) plan.check(lora_advice(work) + service_advice());
  plan.enforce(*device);
}

std::string Engine::service_advice() const {
  if (!plan.service) return "";
  return fmt::format("; a lower max_model_len than {} takes less", served_length(options));
}

// Empty unless the run would fit with adapters.
std::string Engine::lora_advice(const Workload& work) const {
  if (model.adapters()) return "";
  Options adapted = options;
  adapted.lora_r = 16;
  const Model small = read_model(folder, adapted);
  const MemoryPlan other = Planner(small, *device, adapted, folder, communicator->local_size())
                               .training(adapted, work, RankLayout(small, adapted, layout->size()),
                                         communicator->rank());
  if (!other.fits()) return "";
  return fmt::format("; it would fit with LoRA (lora_r {})", *adapted.lora_r);
}

void Engine::load() {
  const ProcessGroup all(*communicator, {0, communicator->size()});
  const int rank = communicator->rank();
  check_models_agree(all, model);
  check_arithmetics_agree(all, options.arithmetic);
  plan.limits = common_limits(all, *layout, plan.limits, plan.activations);
  // Loading has the memory that the steps will have.
  const int64_t room = plan.on_gpu ? free_memory() : std::max(plan.activations, plan.sampling);
  const int threads =
      loading_threads(model, threads_for(options, communicator->local_size()), room);
  agree(all, [&] {
    store.emplace(device, model, weights_folder(), precision_of(options.dtype), trains, threads,
                  Placement{[&](ParameterId id) { return layout->owner(id) == rank; },
                            [&](ParameterId id) { return layout->keeps(rank, id); }});
  });
  store->companions().add_eos_tokens(options.eos_token_ids);
  store->budget().set_capacity(plan.limit - plan.untracked());
  executor.emplace(WorkerContext{*communicator, *layout, *store, options, plan, &planner, &stop});
}

}  // namespace zerodrift
