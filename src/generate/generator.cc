#include "generate/generator.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

#include "base/random.h"
#include "kernels/scalar.h"

namespace zerodrift {
namespace {

std::vector<TokenScore> likeliest_tokens(Device& device, const Tensor& row,
                                         const SamplingOptions& options) {
  const std::vector<float> logits = device.to_host(row);
  std::vector<uint64_t> ranks(options.filter.vocabulary);
  for (int64_t j = 0; j < std::ssize(ranks); ++j) ranks[j] = scalar::rank(logits[j], j);
  std::vector<TokenScore> scores(std::min(options.alternatives, std::ssize(ranks)));
  std::ranges::partial_sort(ranks, ranks.begin() + std::ssize(scores), std::greater());
  for (size_t i = 0; i < scores.size(); ++i) {
    const auto token = static_cast<int32_t>(scalar::id_of(ranks[i]));
    device.score(row, options.filter, {&token, 1}, {&scores[i], 1});
    if (ranks[i] < scores[i].last_kept) scores[i].logprob = -std::numeric_limits<float>::infinity();
  }
  return scores;
}

}  // namespace

Generator::Generator(Device& device, const Model& model, Precision precision,
                     const GeneratorLimits& limits, const StopFlag* stop,
                     ExpertDispatcher* dispatcher)
    : device_(device),
      model_(model),
      precision_(precision),
      limits_(limits),
      stop_(stop),
      dispatcher_(dispatcher),
      rope_(model.rope_tables(device, limits.positions)),
      cache_(device, model, precision, limits),
      decode_graph_(device.make_step_graph()),
      scheduler_(cache_, limits) {
  ZD_CHECK(limits.sequences >= 1 && limits.rows >= limits.sequences && limits.prefixes >= 2);
}

RequestId Generator::submit(Indices prompt, SamplingOptions options,
                            std::shared_ptr<const Snapshot> version, Indices own_prompt) {
  ZD_CHECK(version->precision == precision_);
  check_prompt(prompt, model_.spec(), "the prompt");
  if (!own_prompt.empty()) check_prompt(own_prompt, model_.spec(), "the prompt");
  const int64_t length = std::ssize(prompt) + std::ssize(own_prompt);
  // The last token is never run, so it takes no place in the cache.
  const int64_t longest = std::min(limits_.positions, limits_.pages * kPageSize + 1);
  if (options.max_tokens < 1 || options.max_tokens > longest - length) {
    fail("a prompt of {} tokens asks for {} more, but a sequence can have from {} to {} in all",
         length, options.max_tokens, length + 1, longest);
  }
  const std::lock_guard lock(mutex_);
  return scheduler_.add(prompt, own_prompt, std::move(options), std::move(version));
}

void Generator::feed(RequestId id, Indices tokens) {
  if (!tokens.empty()) check_prompt(tokens, model_.spec(), "what is fed");
  const std::lock_guard lock(mutex_);
  Request* request = scheduler_.find(id);
  if (request == nullptr || !request->parked) fail("request {} is not waiting to be fed", id);
  const int64_t room = request->options.max_tokens - request->trajectory.size() - 1;
  if (std::ssize(tokens) > room) {
    fail("request {} has room for {} fed tokens, not {}", id, room, tokens.size());
  }
  request->trajectory.append_fed(tokens);
  request->trajectory.finished = false;
  request->parked = false;
}

std::optional<Trajectory> Generator::abort(RequestId id) {
  const std::lock_guard lock(mutex_);
  if (scheduler_.find(id) == nullptr) return std::nullopt;
  std::unique_ptr<Request> request = scheduler_.remove(id);
  Trajectory trajectory = std::move(request->trajectory);
  discard(std::move(request));
  return trajectory;
}

void Generator::discard(std::unique_ptr<Request> request) {
  if (stepping_) aborted_.push_back(std::move(request));
}

void Generator::hold_prompt(int64_t holder, RequestId id) {
  const std::lock_guard lock(mutex_);
  const Request* request = scheduler_.find(id);
  if (request == nullptr) return;
  auto held = std::make_unique<Request>();
  held->parent = request->parent;
  held->version = request->version;
  discard(std::exchange(held_[holder], std::move(held)));
}

void Generator::release_prompt(int64_t holder) {
  const std::lock_guard lock(mutex_);
  if (auto entry = held_.extract(holder)) discard(std::move(entry.mapped()));
}

bool Generator::has_work() const {
  const std::lock_guard lock(mutex_);
  return scheduler_.has_work();
}

Tensor Generator::forward(const Runtime& runtime, const TokenRows& rows) {
  const Pass pass = runtime.pass(rows.size());
  Var h = model_.enter(pass, pass.track(embed(pass, model_.embedding(), rows.tokens)));
  for (int64_t l = 0; l < model_.layers(); ++l) {
    runtime.safe_point();
    h = model_.block(l).forward(pass, h, {{rows, cache_.layer(l), rope_}, {dispatcher_}});
  }
  return h.value;
}

// Runs without the lock. Of a request, it reads only the options, which never change.
Generator::Drawn Generator::execute(const Schedule& schedule) {
  Drawn drawn{std::vector<TokenScore>(schedule.draws.size()),
              std::vector<std::vector<TokenScore>>(schedule.draws.size())};
  const auto decodes = [](const Schedule::Run& run) {
    return run.rows.size() == 1 && run.completed == nullptr;
  };
  const auto reads_logits = [](const Schedule::Draw& one) {
    return one.request->options.alternatives > 0;
  };
  // A graph cannot wait for the host, and a dispatcher reads the router's choices in every layer.
  if (dispatcher_ == nullptr && !schedule.runs.empty() &&
      std::ranges::all_of(schedule.runs, decodes) &&
      std::ranges::none_of(schedule.draws, reads_logits)) {
    decode_graph_->run([&] { draw(schedule, drawn); });
  } else {
    decode_graph_->release_memory();
    draw(schedule, drawn);
  }
  return drawn;
}

void Generator::draw(const Schedule& schedule, Drawn& drawn) {
  const Runtime runtime{device_, model_, *schedule.version, {}, stop_};
  Tensor h = schedule.rows.size() > 0 ? forward(runtime, schedule.rows) : Tensor();
  for (const Schedule::Run& run : schedule.runs) {
    if (run.completed == nullptr) continue;
    run.completed->last_hidden = device_.empty(1, h.cols());
    device_.copy(h.slice({run.rows.end - 1, run.rows.end}), run.completed->last_hidden);
  }

  const int64_t count = std::ssize(schedule.draws);
  const Tensor hidden = device_.empty(count, model_.spec().hidden);
  std::vector<Copy> copies;
  std::vector<double> uniforms;
  for (int64_t i = 0; i < count; ++i) {
    const auto& [request, prompt, row, position] = schedule.draws[i];
    copies.push_back({prompt != nullptr ? prompt->last_hidden : h.slice({row, row + 1}),
                      hidden.slice({i, i + 1})});
    const auto& key = request->options.key;
    uniforms.push_back(Random(request->options.seed, Purpose::kSampling)
                           .uniform({key[0], key[1], key[2], position}));
  }
  device_.copy_all(std::exchange(copies, {}));
  h = {};

  const auto filter_of = [&](int64_t i) { return schedule.draws[i].request->options.filter; };
  for (int64_t i = 0; i * limits_.head_rows < count; ++i) {
    const Range chunk = piece(i, limits_.head_rows, count);
    const Tensor logits = model_.logits(runtime.pass(chunk.size()), {hidden.slice(chunk)}).value;
    // One call for each stretch of requests with the same filter.
    for (Range alike{chunk.begin, chunk.begin}; alike.end < chunk.end; alike.begin = alike.end) {
      while (alike.end < chunk.end && filter_of(alike.end) == filter_of(alike.begin)) ++alike.end;
      device_.sample(logits.slice(alike.shifted(-chunk.begin)), filter_of(alike.begin),
                     std::span(uniforms).subspan(alike.begin, alike.size()),
                     std::span(drawn.tokens).subspan(alike.begin, alike.size()));
    }
    for (int64_t row = 0; row < chunk.size(); ++row) {
      const int64_t index = chunk.begin + row;
      const SamplingOptions& options = schedule.draws[index].request->options;
      if (options.alternatives == 0 || !std::isfinite(drawn.tokens[index].logprob)) continue;
      drawn.alternatives[index] = likeliest_tokens(device_, logits.slice({row, row + 1}), options);
    }
  }
}

RequestOutput Generator::append(Request& request, const TokenScore& token) {
  const RequestId id = request.id;
  const auto end = [&](RequestStatus status) {
    return RequestOutput{id, status, token, std::move(scheduler_.remove(id)->trajectory)};
  };
  if (!std::isfinite(token.logprob)) return end(RequestStatus::kFailed);
  const SamplingOptions& options = request.options;
  Trajectory& trajectory = request.trajectory;
  trajectory.append_sampled(token.token, token.logprob, token.full_logprob);
  trajectory.finished = std::ranges::count(options.stop_tokens, token.token) > 0;
  if (trajectory.size() == options.max_tokens) return end(RequestStatus::kDone);
  if (!trajectory.finished) return {id, RequestStatus::kRunning, token};
  if (!options.park_at_stop) return end(RequestStatus::kDone);
  request.parked = true;
  return {id, RequestStatus::kParked, token, trajectory};
}

StepOutput Generator::step() {
  std::unique_lock lock(mutex_);
  ZD_CHECK(!stepping_);
  const Schedule schedule = scheduler_.schedule();
  if (!schedule.version) return {};
  stepping_ = true;
  lock.unlock();

  Drawn drawn;
  std::exception_ptr failure;
  try {
    drawn = execute(schedule);
  } catch (...) {
    failure = std::current_exception();
  }

  lock.lock();
  stepping_ = false;
  const auto aborted = std::exchange(aborted_, {});  // freed on return, still under the lock
  if (failure) {
    Scheduler::discard(schedule);
    std::rethrow_exception(failure);
  }
  Scheduler::advance(schedule);
  StepOutput output{.rows = schedule.rows.size(), .evictions = schedule.evictions};
  for (size_t i = 0; i < drawn.tokens.size(); ++i) {
    Request& request = *schedule.draws[i].request;
    if (scheduler_.find(request.id) == nullptr) continue;
    output.requests.push_back(append(request, drawn.tokens[i]));
    output.requests.back().alternatives = std::move(drawn.alternatives[i]);
  }
  return output;
}

}  // namespace zerodrift
