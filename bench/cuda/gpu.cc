// Times the CUDA device: its matmuls beside cuBLAS in FP32, its router, and a training step.
#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <numeric>

#include "base/random.h"
#include "base/scalar_math.h"
#include "kernels/device.h"
#include "model/storage.h"
#include "zerodrift/trainer.h"

namespace zerodrift {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

void finish_queued_work() { ZD_CHECK(cudaDeviceSynchronize() == cudaSuccess); }

// The median over batches of calls, after one call to warm up.
double seconds_per_call(const std::function<void()>& call) {
  constexpr int kCalls = 10;
  call();
  std::vector<double> times;
  for (int batch = 0; batch < 7; ++batch) {
    finish_queued_work();
    const auto start = Clock::now();
    for (int i = 0; i < kCalls; ++i) call();
    finish_queued_work();
    times.push_back(seconds_since(start) / kCalls);
  }
  return median(times);
}

std::vector<float> normal(int64_t count, int64_t stream) {
  std::vector<float> values(count);
  Random(0, Purpose::kInitialisation).normal(stream, 0, 1, values);
  return values;
}

void time_matmuls(Device& device, cublasHandle_t blas, int rows, int outputs, int inputs) {
  const Tensor x = device.from_host(normal(int64_t{rows} * inputs, 0), inputs);
  const Tensor y = device.from_host(normal(int64_t{rows} * outputs, 1), outputs);
  const Tensor w = device.from_host(normal(int64_t{outputs} * inputs, 2), inputs);
  const Tensor dx = device.empty_like(x);
  const Packing packing{w, device.empty_packed(outputs, inputs, WeightFormat::kFloat32)};
  device.pack({&packing, 1});
  const Product forward{x, &packing.target, y};
  const Product backward{dx, &packing.target, y};
  WeightGradient sum{.dy = y, .x = x, .total = device.zeros(outputs, inputs)};
  for (int64_t end = rows; end > 0; end -= kChainLength) {
    sum.chains.push_back({.rows = {std::max<int64_t>(0, end - kChainLength), end},
                          .follows = end < rows,
                          .closes_pack = end <= kChainLength});
  }

  // cuBLAS is column-major, so it sees each tensor transposed: out = op(a) op(b) + keep * out.
  const auto compare = [&](const char* name, const std::function<void()>& ours, const Tensor& a,
                           bool turn_a, const Tensor& b, bool turn_b, const Tensor& out,
                           float keep) {
    const auto n = [](int64_t size) { return static_cast<int>(size); };
    const auto op = [](bool turn) { return turn ? CUBLAS_OP_T : CUBLAS_OP_N; };
    const float one = 1;
    const double own = seconds_per_call(ours);
    const double peer = seconds_per_call([&] {
      ZD_CHECK(cublasSgemm(blas, op(turn_a), op(turn_b), n(out.cols()), n(out.rows()),
                           n(turn_a ? a.cols() : a.rows()), &one, a.data(), n(a.cols()), b.data(),
                           n(b.cols()), &keep, out.data(), n(out.cols())) == CUBLAS_STATUS_SUCCESS);
    });
    const double teraflop = 2e-12 * rows * outputs * inputs;
    fmt::print("| {} | {} | {} | {} | {:.2f} | {:.2f} | {:.0f}% |\n", name, rows, outputs, inputs,
               teraflop / own, teraflop / peer, 100 * peer / own);
  };
  compare(
      "forward", [&] { device.linear({&forward, 1}, Precision::kFloat32); }, w, true, x, false, y,
      0);
  if (rows < kChainLength) return;
  compare(
      "input gradient", [&] { device.linear_backward({&backward, 1}, false); }, w, false, y, false,
      dx, 0);
  compare(
      "weight gradient", [&] { device.weight_gradient({&sum, 1}); }, x, false, y, true, sum.total,
      1);
}

// A deviation of 0.001 makes near-ties.
void time_router(Device& device, int64_t tokens, int64_t experts, int64_t active, float deviation) {
  std::vector<float> logits = normal(tokens * experts, 3);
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

void time_step(const Path& folder) {
  create_model(folder / "model", R"({"model_type": "qwen3_moe", "vocab_size": 32768,
      "hidden_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 8,
      "num_key_value_heads": 2, "head_dim": 128, "intermediate_size": 512, "num_experts": 16,
      "num_experts_per_tok": 4, "moe_intermediate_size": 512})",
               0);
  Dataset dataset;
  for (int32_t row = 0; row < 8; ++row) {
    Tokens& prompt = dataset.prompts.emplace_back(128);
    std::iota(prompt.begin(), prompt.end(), 128 * row);
  }
  Options options{
      .max_steps = 6, .prompts_per_step = 8, .num_generations = 8, .max_completion_length = 128};
  options.ignore_eos = true;
  options.device = "cuda";
  options.output_dir = folder / "run";

  const auto reward = [](const Rollout& rollout, int64_t /*step*/) {
    Reward last{"last_token", {}};
    for (const Group& group : rollout.groups) {
      for (const Completion& one : group.completions) last.values.emplace_back(one.tokens.back());
    }
    return Scores{{last}};
  };
  std::vector<double> times;
  auto start = Clock::now();
  const auto on_step = [&](const std::string& /*metrics*/) {
    times.push_back(seconds_since(start));
    start = Clock::now();
  };
  Trainer(folder / "model", options, dataset).train({.reward = reward, .on_step = on_step});
  fmt::print(
      "\nOne step of 8 x 8 completions, 128 + 128 tokens, 8 layers of 16 experts: {:.3f} s\n",
      median({times.begin() + 1, times.end()}));
}

void run() {
  const auto device = make_device("cuda", 1);
  // Its default mode keeps FP32 away from the tensor cores.
  cublasHandle_t blas = nullptr;
  ZD_CHECK(cublasCreate(&blas) == CUBLAS_STATUS_SUCCESS);
  fmt::print("| Matmul | Rows | Outputs | Inputs | TFLOP/s | cuBLAS | Share |\n|-|-|-|-|-|-|-|\n");
  for (const int rows : {1, 32, 512, 4096}) {
    time_matmuls(*device, blas, rows, 4096, 4096);
    time_matmuls(*device, blas, rows, 1280, 2560);
  }
  cublasDestroy(blas);

  fmt::print("\n| Tokens | Experts | K | Deviation | Router, us |\n|-|-|-|-|-|\n");
  for (const float deviation : {1.0F, 0.001F}) {
    time_router(*device, 2048, 8, 2, deviation);
    time_router(*device, 8192, 8, 2, deviation);
    time_router(*device, 8192, 64, 8, deviation);
    time_router(*device, 32768, 64, 8, deviation);
  }

  const Path folder =
      std::filesystem::temp_directory_path() / fmt::format("zerodrift-{}", getpid());
  const std::shared_ptr<void> tidy(nullptr, [&](void*) { std::filesystem::remove_all(folder); });
  time_step(folder);
}

}  // namespace
}  // namespace zerodrift

int main() {
  try {
    zerodrift::run();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
