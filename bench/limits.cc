// How near the engine comes to the machine's own limits: thread scaling beside a pure FMA loop, and
// one-sequence decoding beside a plain read of memory.
//
//   bench_limits MODEL_FOLDER [THREADS]
#include <fmt/format.h>

#include <cmath>

#include "api/engine.h"
#include "base/thread_pool.h"
#include "fma_loop.h"
#include "learn/learner.h"
#include "timing.h"

#if defined(__x86_64__)
#define WIDEST_VECTORS __attribute__((target_clones("avx512f", "fma", "default")))
#else
#define WIDEST_VECTORS
#endif

namespace zerodrift::bench {
namespace {

using Words = uint64_t __attribute__((vector_size(64)));

template <int64_t kStreams>
[[gnu::always_inline]] inline void read_streams(const Words* words, int64_t count) {
  // An odd length keeps the streams apart in the caches and in the memory's banks.
  const int64_t length = (count / kStreams - 1) | 1;
  Words all{};
  for (int64_t i = 0; i < length; ++i) {
#pragma GCC unroll 16
    for (int64_t stream = 0; stream < kStreams; ++stream) all |= words[stream * length + i];
  }
  sink = static_cast<float>(all[0] | all[7]);
}

// Machines differ in how many streams read fastest, so all of these are tried.
constexpr std::array kStreamCounts = {1, 2, 4, 8};

WIDEST_VECTORS void read_memory(const Words* words, int64_t count, int streams) {
  if (streams == 1) read_streams<1>(words, count);
  if (streams == 2) read_streams<2>(words, count);
  if (streams == 4) read_streams<4>(words, count);
  if (streams == 8) read_streams<8>(words, count);
}

// The model on a device with this many threads.
class Loaded {
 public:
  Loaded(const Path& folder, int threads) : engine_(folder, with_threads(threads)) {
    engine_.plan_inference();
    engine_.load();
  }

  // A group of the benchmark's workload: sampled, and then learned from.
  void sample_and_learn() {
    const TrainingBatch batch{generate(128, 8, 64).groups, {std::vector<double>(8, 1.0)}};
    if (!gradients_)
      gradients_.emplace(*engine_.device, engine_.model.parameters(),
                         engine_.model.tied_embedding());
    const ModelSpec& spec = engine_.model.spec();
    const auto loss = make_loss(engine_.options, spec, batch);
    const auto snapshot = engine_.store->snapshot();
    const WorkLimits limits{
        .chunk_rows = 1024, .head_rows = 512, .taped_layers = engine_.model.layers()};
    forward_backward({*engine_.device, engine_.model, *snapshot, limits}, *loss, batch.groups,
                     plan_update(batch.groups, *loss, spec, limits), *gradients_);
  }

  SampledGroups generate(int64_t prompt_length, int64_t generations, int64_t length) {
    const Options options{
        .num_generations = generations, .max_completion_length = length, .ignore_eos = true};
    return engine_.executor
        ->sample({group_sampling(options, engine_.model.spec(), 0),
                  {{0, Tokens(prompt_length, 5)}},
                  LimitOverrides()})
        .get();
  }

  // What decoding one token must read.
  double weight_bytes() const {
    const ModelSpec& spec = engine_.model.spec();
    double bytes = 0;
    for (ParameterId id = 0; id < std::ssize(engine_.model.parameters()); ++id) {
      const Parameter& parameter = engine_.model.parameters()[id];
      const bool skipped = parameter.expert >= 0 &&
                           parameter.expert >= spec.layers[parameter.layer].moe()->router.active;
      if (!skipped && (id != engine_.model.embedding() || spec.tied))
        bytes += 4.0 * static_cast<double>(parameter.size());
    }
    return bytes;
  }

  Device& device() const { return *engine_.device; }

 private:
  static Options with_threads(int threads) { return {.threads = threads}; }

  Engine engine_;
  std::optional<Gradients> gradients_;
};

void measure_scaling(Loaded& one, Loaded& many, ThreadPool& pool) {
  constexpr int64_t kRounds = 400'000'000;
  const int threads = pool.threads();
  const Race race({[&] { fma_loop(kRounds); },
                   [&] { pool.run(threads, [&](int64_t, int) { fma_loop(kRounds / threads); }); },
                   [&] { one.sample_and_learn(); }, [&] { many.sample_and_learn(); }},
                  9);
  const double machine = race.speedup(1, 0);
  const double ours = race.speedup(3, 2);
  fmt::print("one thread's FMA loop: {:.0f} GFLOP/s\n",
             1e-9 * fma_loop(1) * kRounds / race.seconds(0));
  fmt::print(
      "{} threads over 1: FMA loop {:.2f}x, sampling and learning a group {:.2f}x ({:.0f}%)\n",
      threads, machine, ours, 100 * ours / machine);
}

void measure_decoding(Loaded& model, ThreadPool& pool) {
  constexpr int64_t kTokens = 32;
  const Tensor memory = model.device().zeros(1024, int64_t{1} << 18);
  const auto* words = reinterpret_cast<const Words*>(memory.data());
  const int64_t share = memory.size() / 16 / pool.threads();
  std::vector<std::function<void()>> contenders = {[&] { model.generate(1, 1, kTokens); }};
  for (const int streams : kStreamCounts) {
    contenders.emplace_back([&, streams] {
      pool.run(pool.threads(),
               [&](int64_t task, int) { read_memory(words + task * share, share, streams); });
    });
  }
  const Race race(contenders, 15);
  const double bandwidth =
      4e-9 * static_cast<double>(memory.size()) / race.seconds(race.fastest_from(1));
  const double streamed = 1e-9 * model.weight_bytes() * kTokens / race.seconds(0);
  fmt::print(
      "memory read {:.1f} GB/s; one sequence decodes {:.0f} tokens/s, {:.1f} GB/s of weights "
      "({:.0f}%)\n",
      bandwidth, kTokens / race.seconds(0), streamed, 100 * streamed / bandwidth);
}

void run(const Path& folder, int threads) {
  Loaded one(folder, 1);
  Loaded many(folder, threads);
  ThreadPool pool(threads);
  measure_scaling(one, many, pool);
  measure_decoding(many, pool);
}

}  // namespace
}  // namespace zerodrift::bench

int main(int argc, char** argv) {
  if (argc < 2) {
    fmt::print(stderr, "usage: bench_limits MODEL_FOLDER [THREADS]\n");
    return 2;
  }
  zerodrift::bench::run(argv[1], argc > 2 ? std::stoi(argv[2]) : 2);
}
