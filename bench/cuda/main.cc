// Times the CUDA device. docs/cuda.md describes the sections; the kit runs them all.
//
//   bench_cuda [--small] probe|matmul|attention|router|step...
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <map>
#include <numeric>

#include "base/random.h"
#include "base/scalar_math.h"
#include "cublas.h"
#include "io/json.h"
#include "kernels/cuda/make_cuda_device.h"
#include "kernels/cuda/runtime.h"
#include "kernels/mma.h"
#include "kernels/mma_probe.h"
#include "learn/micro_batch.h"
#include "model/mixers/batch_kv.h"
#include "model/storage.h"
#include "zerodrift/trainer.h"

namespace zerodrift::bench {
namespace {

using Clock = std::chrono::steady_clock;

// For checking the benchmark itself: every large size is divided by this.
int64_t shrink = 1;
int64_t sized(int64_t full) { return ceil_div(full, shrink); }

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// The median over batches of calls, after one call to warm up.
double seconds_per_call(const std::function<void()>& call,
                        const std::function<void()>& wait = gpu::synchronize) {
  const int64_t calls = sized(10);
  gpu::synchronize();
  call();
  std::vector<double> times;
  for (int64_t batch = 0; batch < sized(5); ++batch) {
    wait();
    const auto start = Clock::now();
    for (int64_t i = 0; i < calls; ++i) call();
    wait();
    times.push_back(seconds_since(start) / static_cast<double>(calls));
  }
  return median(times);
}

// A prime number of random values, repeated, since drawing them all would take seconds.
std::vector<float> normal(int64_t count) {
  std::vector<float> values(count);
  const int64_t drawn = std::min<int64_t>(count, 1000003);
  Random(0, Purpose::kInitialisation).normal(count, 0, 1, std::span(values).first(drawn));
  for (int64_t i = drawn; i < count; ++i) values[i] = values[i - drawn];
  return values;
}

Tensor normal(Device& device, int64_t rows, int64_t cols) {
  return device.from_host(normal(rows * cols), cols);
}

Arithmetic nearest_profile() { return nearest_arithmetic(*make_cuda_device(Arithmetic::kHopper)); }

// With no probe, so that a GPU which it refuses is still timed.
void for_devices(const std::function<void(Device&)>& body) {
  body(*make_cuda_device(Arithmetic::kPortable));
  body(*make_cuda_device(nearest_profile()));
}

void probe() {
  constexpr size_t kShown = 40;
  fmt::print("{} multiprocessors, {} MiB free\n", gpu::multiprocessors(), gpu::free_bytes() / kMiB);
  const Arithmetic nearest = nearest_profile();
  const std::vector<MmaCase> cases = probing_mma_cases();
  const std::vector<float> results = run_mma_cases(*make_cuda_device(nearest), cases);
  const std::vector<int64_t> wrong = mismatches(nearest, cases, results);
  for (const int64_t i : std::span(wrong).first(std::min(wrong.size(), kShown))) {
    const auto& [a, b, c] = cases[i];
    fmt::print("case {}: a {:a}; b {:a}; c {:a} gives {:a}, and in {} {:a}\n", i, fmt::join(a, " "),
               fmt::join(b, " "), c, results[i], name_of(nearest), mma(nearest, a, b, c));
  }
  fmt::print("The tensor cores compute {}.\n", name_of(native_arithmetic()));
}

// cuBLAS gets BF16 operands beside tensor cores, and FP32 ones beside `portable`.
void time_matmuls(Device& device, const Cublas& blas, int64_t rows, int64_t outputs,
                  int64_t inputs) {
  const bool narrow = device.uses_tensor_cores();
  const Tensor x = normal(device, rows, inputs);
  const Tensor y = normal(device, rows, outputs);
  const Tensor w = normal(device, outputs, inputs);
  const Packing packing{
      w, device.empty_packed(outputs, inputs,
                             narrow ? WeightFormat::kBfloat16 : WeightFormat::kFloat32)};
  device.pack({&packing, 1});
  const Product forward{x, &packing.target, device.empty_like(y)};
  const Product backward{device.empty_like(x), &packing.target, y};
  WeightGradient sum{.dy = y, .x = x, .total = device.zeros(outputs, inputs)};
  for (int64_t end = rows; end > 0; end -= kChainLength) {
    sum.chains.push_back({.rows = {std::max<int64_t>(0, end - kChainLength), end},
                          .follows = end < rows,
                          .closes_pack = end <= kChainLength});
  }

  const auto peers = [&](const Tensor& tensor) {
    return device.cast(tensor, narrow ? DType::kBfloat16 : DType::kFloat32);
  };
  const auto compare = [&](const char* name, const std::function<void()>& ours, const Tensor& a,
                           bool turn_a, const Tensor& b, bool turn_b, const Tensor& out,
                           float keep) {
    const double teraflop = 2e-12 * static_cast<double>(rows * outputs * inputs);
    const double own = seconds_per_call(ours);
    fmt::print("| {} | {} | {} | {} | {} | {:.1f} | {:.2f} | ", name_of(device.arithmetic()), name,
               rows, outputs, inputs, 1e6 * own, teraflop / own);
    if (!blas || shrink > 1) return fmt::print("| |\n");
    const double peer = seconds_per_call([&] { blas.multiply(a, turn_a, b, turn_b, out, keep); },
                                         [&] { blas.wait_for(out); });
    fmt::print("{:.2f} | {:.0f}% |\n", teraflop / peer, 100 * peer / own);
  };
  compare(
      "forward", [&] { device.linear({&forward, 1}, Precision::kBfloat16); }, peers(w), true,
      peers(x), false, peers(forward.y), 0);
  if (rows < sized(kChainLength)) return;
  compare(
      "input gradient", [&] { device.linear_backward({&backward, 1}, false); }, peers(w), false,
      peers(y), false, peers(backward.x), 0);
  compare(
      "weight gradient", [&] { device.weight_gradient({&sum, 1}); }, peers(x), false, peers(y),
      true, sum.total, 1);
}

void matmul() {
  gpu::synchronize();  // opens the GPU, or says why it cannot
  const Cublas blas;
  if (!blas) fmt::print("cuBLAS is not available, so its columns are empty.\n");
  fmt::print(
      "| Arithmetic | Matmul | Rows | Outputs | Inputs | us | TFLOP/s | cuBLAS | Share "
      "|\n|-|-|-|-|-|-|-|-|-|\n");
  for_devices([&](Device& device) {
    for (const int64_t rows : {1, 64, 512, 8192}) {
      time_matmuls(device, blas, sized(rows), sized(4096), sized(4096));
      time_matmuls(device, blas, sized(rows), sized(1280), sized(2560));
    }
  });
}

// Heads of Qwen3-30B-A3B, on one group that has a prompt of `length` and completions as long.
void time_attention(Device& device, int64_t completions, int64_t length) {
  const HeadShape shape{sized(32) * (shrink > 1 ? 2 : 1), sized(4), shrink > 1 ? 8 : 128};
  const TrajectoryGroup group{0, Tokens(length),
                              std::vector(completions, Trajectory{Tokens(length)})};
  const MicroBatch batch({&group, 1}, {.packs = {{0}}, .runs_last_token = true},
                         {.chunk_rows = 1 << 20});
  const BatchKv pages(batch.sequences);
  const PagedRows rows = pages.locate(batch.chunks.front().rows);
  const Tensor q = normal(device, rows.size(), shape.heads * shape.head_dim);
  const Tensor k = normal(device, rows.size(), shape.kv_heads * shape.head_dim);
  const Attention whole{
      .q = q,
      .cache = {device.empty(pages.pages(), shape.page_elements(), DType::kBfloat16), shape},
      .tiles = rows.tiles,
      .scale = 0.1F,
      .y = device.empty_like(q),
      .softmax = device.empty(q.rows(), 2 * shape.heads)};
  const AttentionGradients grads{q, rows.spans, device.empty_like(q),
                                 device.zeros(k.rows(), k.cols()),
                                 device.zeros(k.rows(), k.cols())};
  device.store_kv(k, k, rows.slots, whole.cache);

  PagedRows last;
  for (const QueryTile& tile : rows.tiles) {
    if (tile.position + tile.rows.size() == 2 * length)
      last.append({2 * length - 1, 2 * length}, tile.pages);
  }
  Attention decoding = whole;
  decoding.tiles = last.tiles;
  const double forward = seconds_per_call([&] { device.attend(whole, Precision::kBfloat16); });
  const double backward = seconds_per_call([&] { device.attend_backward(whole, grads); });
  const double decode = seconds_per_call([&] { device.attend(decoding, Precision::kBfloat16); });
  fmt::print("| {} | {} | {} | {:.0f} | {:.0f} | {:.1f} |\n", name_of(device.arithmetic()),
             completions, length, 1e6 * forward, 1e6 * backward, 1e6 * decode);
}

void attention() {
  fmt::print(
      "| Arithmetic | Completions | Length | Forward, us | Backward, us | Decoding, us "
      "|\n|-|-|-|-|-|-|\n");
  for_devices([](Device& device) {
    time_attention(device, sized(64), sized(256));
    time_attention(device, sized(8), sized(2048));
  });
}

// A deviation of 0.001 makes near-ties.
void time_router(Device& device, int64_t tokens, int64_t experts, int64_t active, float deviation) {
  std::vector<float> logits = normal(tokens * experts);
  for (float& logit : logits) logit = math::round_bfloat16(logit * deviation);
  const auto routing_on = [&](Device& chosen, std::vector<int32_t>& choices) {
    choices.resize(tokens * active);
    return Routing{.logits = chosen.from_host(logits, experts),
                   .experts = choices,
                   .weights = chosen.empty(tokens, active)};
  };
  std::vector<int32_t> expected;
  std::vector<int32_t> actual;
  const auto reference = make_device("reference", 1);
  reference->route(routing_on(*reference, expected), Precision::kBfloat16);
  const Routing routing = routing_on(device, actual);
  const double seconds = seconds_per_call([&] { device.route(routing, Precision::kBfloat16); });
  if (actual != expected) fail<RunError>("the router chose other experts than the reference");
  fmt::print("| {} | {} | {} | {} | {:.1f} |\n", tokens, experts, active, deviation, 1e6 * seconds);
}

void router() {
  const auto device = make_device("cuda", 1);
  fmt::print("| Tokens | Experts | K | Deviation | Router, us |\n|-|-|-|-|-|\n");
  for (const float deviation : {1.0F, 0.001F}) {
    time_router(*device, sized(2048), 8, 2, deviation);
    time_router(*device, sized(8192), 8, 2, deviation);
    time_router(*device, sized(8192), 64, 8, deviation);
    time_router(*device, sized(32768), 64, 8, deviation);
  }
}

// Each matrix is a stretch of one pool of random values, stored in BF16 as real models are.
void write_random_model(const Path& folder, const Json& config) {
  const Model model(config.dump(), "the config");
  const std::vector<float> pool = normal(1000003);
  const auto values = [&](ParameterId id, int64_t first, std::span<float> out) {
    if (!model.parameters()[id].is_matrix()) return std::fill(out.begin(), out.end(), 1.0F);
    size_t next = (int64_t{id} * 7919 + first) % pool.size();
    for (float& value : out) {
      value = 0.02F * pool[next];
      if (++next == pool.size()) next = 0;
    }
  };
  std::filesystem::create_directories(folder);
  write_tensors(folder, "model", Storage(model).to_write(values, true));
  write_config(folder, model, true);
}

// torch_step.py does the same work.
void step() {
  native_arithmetic();  // fails before the model is written, if it is going to
  const Path folder =
      std::filesystem::temp_directory_path() / fmt::format("zerodrift-{}", getpid());
  const std::shared_ptr<void> tidy(nullptr, [&](void*) { std::filesystem::remove_all(folder); });
  const Json config = {{"model_type", "qwen3_moe"},
                       {"vocab_size", sized(49152)},
                       {"hidden_size", sized(1024)},
                       {"num_hidden_layers", sized(24)},
                       {"num_attention_heads", sized(16)},
                       {"num_key_value_heads", sized(8)},
                       {"head_dim", 64},
                       {"num_experts", 32},
                       {"num_experts_per_tok", 8},
                       {"moe_intermediate_size", sized(512)}};
  write_random_model(folder / "model", config);
  Dataset dataset;
  for (int32_t row = 0; row < sized(8); ++row) {
    Tokens& prompt = dataset.prompts.emplace_back(sized(128));
    std::iota(prompt.begin(), prompt.end(), 128 * row);
  }
  constexpr int64_t kSteps = 4;
  Options options{.max_steps = kSteps + 1,
                  .prompts_per_step = sized(8),
                  .num_generations = shrink > 1 ? 2 : 8,
                  .max_completion_length = sized(128)};
  options.ignore_eos = true;
  options.device = "cuda";
  options.dtype = "bfloat16";
  options.arithmetic = "native";
  options.output_dir = folder / "run";

  const auto reward = [](const Rollout& rollout, int64_t /*step*/) {
    Reward last{"last_token", {}};
    for (const Group& group : rollout.groups) {
      for (const Completion& one : group.completions) last.values.emplace_back(one.tokens.back());
    }
    return Scores{{last}};
  };
  std::vector<double> times;
  const auto on_step = [&](const std::string& metrics) {
    fmt::print("{}\n", metrics);
    times.push_back(Json::parse(metrics).at("step_time"));
    if (std::ssize(times) < kSteps) return;
    fmt::print("zerodrift: {:.3f} s a step\n", median({times.begin() + 1, times.end()}));
    // Any orderly end would first save the run, which is 20 GB.
    std::filesystem::remove_all(folder);
    std::_Exit(0);
  };
  Trainer(folder / "model", options, dataset).train({.reward = reward, .on_step = on_step});
}

void run(std::vector<std::string> words) {
  const std::map<std::string, void (*)()> sections = {{"probe", probe},
                                                      {"matmul", matmul},
                                                      {"attention", attention},
                                                      {"router", router},
                                                      {"step", step}};
  if (std::erase(words, "--small") > 0) shrink = 128;
  const auto known = [&](const std::string& word) { return sections.contains(word); };
  const auto last = std::ranges::find(words, "step");
  if (words.empty() || !std::ranges::all_of(words, known) || words.end() - last > 1) {
    fail("usage: bench_cuda [--small] [probe] [matmul] [attention] [router] [step]");
  }
  for (const std::string& word : words) sections.at(word)();
}

}  // namespace
}  // namespace zerodrift::bench

int main(int argc, char** argv) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  try {
    zerodrift::bench::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
