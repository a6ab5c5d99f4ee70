// The gated delta rule. A block is one warp, and a thread has one column of a head's state or, for
// the gradients that sum over the columns, one row. Shared memory holds each thread's own numbers,
// side by side so that they fall in different banks, and no thread waits for another.
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/scans.h"
#include "kernels/cuda/team.h"

namespace zerodrift::gpu {
namespace {

constexpr int kInterval = DeltaRule::kInterval;

struct RuleView {
  explicit RuleView(const DeltaRule& rule)
      : q(rule.q.data()),
        k(rule.k.data()),
        v(rule.v.data()),
        beta(rule.beta.data()),
        decay(rule.decay.data()),
        heads(rule.heads()),
        keys(rule.key_dim()),
        values(rule.value_dim()) {}

  constexpr int64_t state_size() const { return heads * keys * values; }

  const float* q;
  const float* k;
  const float* v;
  const float* beta;
  const float* decay;
  int64_t heads;
  int64_t keys;
  int64_t values;
};

struct GradientsView {
  GradientsView() = default;
  explicit GradientsView(const DeltaRuleGradients& grads)
      : dy(grads.dy.data()),
        dq(grads.dq.data()),
        dk(grads.dk.data()),
        dv(grads.dv.data()),
        dbeta(grads.dbeta.data()),
        ddecay(grads.ddecay.data()),
        kept(grads.kept.data()),
        errors(grads.errors.data()),
        decay_terms(grads.decay_terms.data()) {}

  const float* dy = nullptr;
  float* dq = nullptr;
  float* dk = nullptr;
  float* dv = nullptr;
  float* dbeta = nullptr;
  float* ddecay = nullptr;
  float* kept = nullptr;
  float* errors = nullptr;
  float* decay_terms = nullptr;
};

// A thread's own array, which begins `first` numbers into its share of shared memory.
class OwnArray {
 public:
  __device__ explicit OwnArray(int first = 0)
      : data_(&shared_memory<float>() + first * kWarp + thread_id()) {}
  __device__ float& operator[](int64_t i) const { return data_[i * kWarp]; }

  static size_t shared_bytes(int64_t numbers) { return numbers * kWarp * sizeof(float); }

 private:
  float* data_;
};

// This thread's scan, head, and row or column of the `count` that a head has.
struct Line {
  __device__ Line(const JobTable<ScanView>& jobs, int64_t count) {
    const Placed<ScanView> placed = jobs.find();
    const int64_t item = placed.block * kWarp + thread_id();
    scan = placed.job;
    head = item / count;
    index = item % count;
  }

  ScanView scan{};
  int64_t head = 0;  // it may be past the last
  int64_t index = 0;
};

// Without `y` it serves the backward pass, and writes the errors and the kept states instead.
__global__ void delta_rule_kernel(JobTable<ScanView> jobs, RuleView rule, float* y,
                                  Precision precision, GradientsView grads) {
  const Line line(jobs, rule.values);
  if (line.head >= rule.heads) return;
  const Range rows = line.scan.rows;
  const int64_t column = line.head * rule.keys * rule.values + line.index;
  const OwnArray state;
  const auto copy_to = [&](float* to) {
    for (int64_t i = 0; i < rule.keys; ++i) to[column + i * rule.values] = state[i];
  };
  const auto key_of = [&](int64_t row) {
    return rule.k + (row * rule.heads + line.head) * rule.keys;
  };
  float recalled = 0;
  for (int64_t i = 0; i < rule.keys; ++i) {
    state[i] = line.scan.before[column + i * rule.values];
    recalled = std::fma(key_of(rows.begin)[i], state[i], recalled);
  }
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    if (y == nullptr && row > rows.begin && (row - rows.begin) % kInterval == 0) {
      copy_to(grads.kept + DeltaRule::kept_index(row) * rule.state_size());
    }
    const int64_t head = row * rule.heads + line.head;
    const int64_t at = head * rule.values + line.index;
    const float* q = rule.q + head * rule.keys;
    const float* k = key_of(row);
    const float* next_k = key_of(least(row + 1, rows.end - 1));
    const float decay = rule.decay[head];
    const float error = std::fma(-decay, recalled, rule.v[at]);
    const float written = rule.beta[head] * error;
    float out = 0;
    recalled = 0;
#pragma unroll 8
    for (int64_t i = 0; i < rule.keys; ++i) {
      const float now = std::fma(k[i], written, decay * state[i]);
      state[i] = now;
      out = std::fma(q[i], now, out);
      recalled = std::fma(next_k[i], now, recalled);
    }
    if (y != nullptr) {
      y[at] = scalar::rounded(out, precision);
    } else {
      grads.errors[at] = error;
    }
  }
  if (y != nullptr && line.scan.after != nullptr) copy_to(line.scan.after);
}

// Leaves the gradient of beta * error in dv.
__global__ void written_gradient_kernel(JobTable<ScanView> jobs, RuleView rule,
                                        GradientsView grads) {
  const Line line(jobs, rule.values);
  if (line.head >= rule.heads) return;
  const OwnArray d;
  for (int64_t i = 0; i < rule.keys; ++i) {
    d[i] = line.scan.gradient[(line.head * rule.keys + i) * rule.values + line.index];
  }
  for (int64_t row = line.scan.rows.end - 1; row >= line.scan.rows.begin; --row) {
    const int64_t head = row * rule.heads + line.head;
    const float* q = rule.q + head * rule.keys;
    const float* k = rule.k + head * rule.keys;
    const float dy = grads.dy[head * rule.values + line.index];
    float sum = 0;
#pragma unroll 8
    for (int64_t i = 0; i < rule.keys; ++i) sum = std::fma(k[i], std::fma(q[i], dy, d[i]), sum);
    grads.dv[head * rule.values + line.index] = sum;
    const float dv = rule.beta[head] * sum;
    const float decay = rule.decay[head];
#pragma unroll 8
    for (int64_t i = 0; i < rule.keys; ++i)
      d[i] = decay * std::fma(-k[i], dv, std::fma(q[i], dy, d[i]));
  }
}

// This team's head, counted through all rows, or -1 past its scan's end.
__device__ int64_t team_head(const JobTable<ScanView>& jobs, int64_t heads) {
  const Placed<ScanView> placed = jobs.find();
  const int64_t head =
      placed.job.rows.begin * heads + (placed.block * kBlockThreads + thread_id()) / kTeam;
  return head < placed.job.rows.end * heads ? head : -1;
}

// Finishes dbeta and dv, and turns each error into what was written.
__global__ void beta_gradient_kernel(JobTable<ScanView> jobs, RuleView rule, GradientsView grads) {
  const int64_t head = team_head(jobs, rule.heads);
  if (head < 0) return;
  float* dv = grads.dv + head * rule.values;
  float* errors = grads.errors + head * rule.values;
  const auto dbeta = static_cast<float>(dot(dv, errors, rule.values));
  if (lane_id() == 0) grads.dbeta[head] = dbeta;
  for (int64_t j = lane_id(); j < rule.values; j += kTeam) {
    dv[j] *= rule.beta[head];
    errors[j] *= rule.beta[head];
  }
}

constexpr int kKeyArrays = 5;

// Each element of the thread's row goes forward through an interval, and its gradient back.
__global__ void key_gradient_kernel(JobTable<ScanView> jobs, RuleView rule, GradientsView grads) {
  const Line line(jobs, rule.keys);
  if (line.head >= rule.heads) return;
  const int64_t first = (line.head * rule.keys + line.index) * rule.values;
  const OwnArray before(0);
  const OwnArray dq(kInterval);
  const OwnArray dk_written(2 * kInterval);
  const OwnArray dk_read(3 * kInterval);
  const OwnArray ddecay(4 * kInterval);
  for (int64_t n = ceil_div(line.scan.rows.size(), kInterval) - 1; n >= 0; --n) {
    const Range rows = piece(n, kInterval, line.scan.rows.size()).shifted(line.scan.rows.begin);
    const float* start = n == 0
                             ? line.scan.before
                             : grads.kept + DeltaRule::kept_index(rows.begin) * rule.state_size();
    const auto head = [&](int64_t t) { return (rows.begin + t) * rule.heads + line.head; };
    const auto key = [&](int64_t t) { return head(t) * rule.keys + line.index; };
    for (int64_t t = 0; t < rows.size(); ++t) dq[t] = dk_written[t] = dk_read[t] = ddecay[t] = 0;
    for (int64_t j = 0; j < rule.values; ++j) {
      float now = start[first + j];
      for (int64_t t = 0; t < rows.size(); ++t) {
        const int64_t at = head(t) * rule.values + j;
        before[t] = now;
        now = std::fma(rule.k[key(t)], grads.errors[at], rule.decay[head(t)] * now);
        dq[t] = std::fma(grads.dy[at], now, dq[t]);
      }
      float d = line.scan.gradient[first + j];
      for (int64_t t = rows.size() - 1; t >= 0; --t) {
        const int64_t at = head(t) * rule.values + j;
        d = std::fma(rule.q[key(t)], grads.dy[at], d);
        dk_written[t] = std::fma(grads.errors[at], d, dk_written[t]);
        dk_read[t] = std::fma(grads.dv[at], before[t], dk_read[t]);
        d = std::fma(-rule.k[key(t)], grads.dv[at], d);
        ddecay[t] = std::fma(d, before[t], ddecay[t]);
        d *= rule.decay[head(t)];
      }
      line.scan.gradient[first + j] = d;
    }
    for (int64_t t = 0; t < rows.size(); ++t) {
      grads.dq[key(t)] = dq[t];
      grads.dk[key(t)] = std::fma(-rule.decay[head(t)], dk_read[t], dk_written[t]);
      grads.decay_terms[key(t)] = ddecay[t];
    }
  }
}

__global__ void decay_sum_kernel(JobTable<ScanView> jobs, RuleView rule, GradientsView grads) {
  const int64_t head = team_head(jobs, rule.heads);
  if (head < 0) return;
  const float* terms = grads.decay_terms + head * rule.keys;
  const auto sum = static_cast<float>(row_sum(rule.keys, [=](int64_t i) { return terms[i]; }));
  if (lane_id() == 0) grads.ddecay[head] = sum;
}

// A thread for each of the `count` rows or columns of each head's state.
JobList<ScanView> line_jobs(const DeltaRule& rule, int64_t count) {
  return scan_jobs(rule.scans, [&](const Scan&) { return ceil_div(rule.heads() * count, kWarp); });
}

}  // namespace

void CudaDevice::delta_rule(const DeltaRule& rule, const Tensor& y, Precision precision) {
  line_jobs(rule, rule.value_dim())
      .launch(delta_rule_kernel, kWarp, OwnArray::shared_bytes(rule.key_dim()), RuleView(rule),
              y.data(), precision, GradientsView());
}

void CudaDevice::delta_rule_backward(const DeltaRule& rule, const DeltaRuleGradients& grads) {
  const RuleView view(rule);
  const GradientsView gradients(grads);
  const JobList<ScanView> columns = line_jobs(rule, rule.value_dim());
  const JobList<ScanView> heads = scan_jobs(rule.scans, [&](const Scan& scan) {
    return team_each(scan.rows.size() * rule.heads()).blocks;
  });
  const size_t column_bytes = OwnArray::shared_bytes(rule.key_dim());
  columns.launch(delta_rule_kernel, kWarp, column_bytes, view, nullptr, Precision::kFloat32,
                 gradients);
  columns.launch(written_gradient_kernel, kWarp, column_bytes, view, gradients);
  heads.launch(beta_gradient_kernel, kBlockThreads, 0, view, gradients);
  line_jobs(rule, rule.key_dim())
      .launch(key_gradient_kernel, kWarp, OwnArray::shared_bytes(int64_t{kKeyArrays} * kInterval),
              view, gradients);
  heads.launch(decay_sum_kernel, kBlockThreads, 0, view, gradients);
}

}  // namespace zerodrift::gpu
