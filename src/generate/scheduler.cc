#include "generate/scheduler.h"

#include <algorithm>
#include <set>

namespace zerodrift {
namespace {

// How many tokens follow the request's shared prompt.
int64_t own_length(const Request& request) {
  return std::ssize(request.trajectory.own_prompt) + request.trajectory.size();
}

// How many of those its state has taken in.
int64_t own_length_run(const Request& request) {
  return request.state->length() - std::ssize(request.parent->tokens);
}

// The next that it has yet to take in. Its own prompt and its completion go in separate passes.
Indices pending_tokens(const Request& request) {
  const Indices own_prompt = request.trajectory.own_prompt;
  const int64_t run = own_length_run(request);
  return run < std::ssize(own_prompt)
             ? own_prompt.subspan(run)
             : Indices(request.trajectory.tokens).subspan(run - std::ssize(own_prompt));
}

bool is_decoding(const Request& request) {
  return request.state && own_length(request) - own_length_run(request) == 1;
}

void evict(Prefix& prefix) {
  prefix.state = nullptr;
  prefix.last_hidden = {};
}

}  // namespace

RequestId Scheduler::add(Indices prompt, Indices own_prompt, SamplingOptions options,
                         std::shared_ptr<const Snapshot> version) {
  auto request = std::make_unique<Request>();
  request->parent = prefixes_.insert(version.get(), prompt);
  request->trajectory.own_prompt.assign(own_prompt.begin(), own_prompt.end());
  request->id = next_id_;
  request->options = std::move(options);
  request->version = std::move(version);
  requests_.emplace(next_id_, std::move(request));
  return next_id_++;
}

Request* Scheduler::find(RequestId id) {
  const auto found = requests_.find(id);
  return found != requests_.end() ? found->second.get() : nullptr;
}

std::unique_ptr<Request> Scheduler::remove(RequestId id) {
  return std::move(requests_.extract(id).mapped());
}

bool Scheduler::has_work() const {
  return std::ranges::any_of(requests_, [](const auto& entry) { return !entry.second->parked; });
}

// Pages are counted as a layer that sees every position takes them.
Scheduler::Admitted Scheduler::admit() const {
  Admitted admitted;
  std::set<const Prefix*> prompts;
  int64_t pages = 0;
  for (const auto& [id, request] : requests_) {
    if (request->parked) continue;
    const int64_t length = std::ssize(request->parent->tokens);
    const int64_t tokens =
        std::min(request->options.max_tokens, request->trajectory.size() + limits_.lookahead);
    const int64_t to_run = std::ssize(request->trajectory.own_prompt) + tokens - 1;
    if (prompts.insert(request->parent.get()).second) pages += ceil_div(length, kPageSize);
    if (to_run > 0) pages += ceil_div(length % kPageSize + to_run, kPageSize);
    const int64_t count = std::ssize(admitted.running);
    if (count == limits_.sequences || (count > 0 && pages > limits_.pages)) {
      admitted.next = request.get();
      break;
    }
    admitted.running.push_back(request.get());
  }
  return admitted;
}

// Versions take turns in the order of their addresses, which is as good as any.
std::shared_ptr<const Snapshot> Scheduler::next_version(std::span<Request* const> running) {
  std::map<const Snapshot*, Request*> by_version;
  for (Request* request : running) by_version.try_emplace(request->version.get(), request);
  auto next = by_version.upper_bound(last_version_);
  if (next == by_version.end()) next = by_version.begin();
  last_version_ = next->first;
  return next->second->version;
}

void Scheduler::use_state(Sequence& sequence, Schedule& schedule) {
  sequence.used_at = step_;
  if (sequence.state) return;
  Prefix* parent = sequence.parent.get();
  if (cache_.full()) {
    // The running requests use fewer states than there are, so another than the parent can go.
    const int64_t parent_used_at = parent != nullptr ? std::exchange(parent->used_at, step_) : 0;
    const bool evicted = evict_one(schedule);
    ZD_CHECK(evicted);
    if (parent != nullptr) parent->used_at = parent_used_at;
  }
  sequence.state =
      std::make_unique<SequenceState>(cache_, parent != nullptr ? parent->state.get() : nullptr);
}

Prefix& Scheduler::next_to_prefill(const std::shared_ptr<Prefix>& prefix, Schedule& schedule) {
  const bool starts = !prefix->state;
  if (starts && prefix->parent && !prefix->parent->last_hidden) {
    return next_to_prefill(prefix->parent, schedule);
  }
  use_state(*prefix, schedule);
  if (!starts) return *prefix;
  std::erase_if(cached_, [&](const auto& other) {
    return other.expired() || !other.lock()->state || other.lock() == prefix;
  });
  cached_.push_back(prefix);
  if (Prefix* victim = std::ssize(cached_) > limits_.prefixes ? least_needed_prefix() : nullptr) {
    evict(*victim);
    ++schedule.evictions;
  }
  return *prefix;
}

// Of those that this step does not use, the one that has gone longest with no request waiting.
Prefix* Scheduler::least_needed_prefix() const {
  Prefix* least = nullptr;
  for (const std::weak_ptr<Prefix>& entry : cached_) {
    Prefix* prefix = entry.lock().get();
    if (prefix == nullptr || !prefix->state || prefix->used_at == step_) continue;
    if (least == nullptr || prefix->awaited_at < least->awaited_at) least = prefix;
  }
  return least;
}

// In order: an idle prefix, a parked request, a younger request, and a prefix that one waits for.
bool Scheduler::evict_one(Schedule& schedule) {
  Prefix* prefix = least_needed_prefix();
  Request* request = nullptr;
  if (prefix == nullptr || prefix->awaited_at == step_) {
    for (const auto& [id, other] : requests_) {
      if (!other->state || other->used_at == step_) continue;
      if (request == nullptr || other->parked || !request->parked) request = other.get();
    }
  }
  if (request != nullptr) {
    request->state = nullptr;
  } else if (prefix != nullptr) {
    evict(*prefix);
  } else {
    return false;
  }
  ++schedule.evictions;
  return true;
}

bool Scheduler::run(Sequence& sequence, Indices pending, int64_t most, Schedule& schedule) {
  const int64_t count = std::min(most, std::ssize(pending));
  while (!sequence.state->reserve(count)) {
    if (!evict_one(schedule)) return false;
  }
  schedule.runs.push_back({&sequence, Range{0, count}.shifted(schedule.rows.size())});
  schedule.rows.append(sequence.state->slot(), sequence.state->length(), pending.first(count));
  return true;
}

bool Scheduler::prefill_prompt(Request& request, int64_t& spare_rows, Schedule& schedule) {
  Prefix& prefix = next_to_prefill(request.parent, schedule);
  if (request.version != schedule.version) return true;
  const auto find_run = [&] {
    return std::ranges::find(schedule.runs, &prefix, &Schedule::Run::sequence);
  };
  if (spare_rows > 0 && find_run() == schedule.runs.end()) {
    const Indices pending = Indices(prefix.tokens).subspan(prefix.state->length());
    if (!run(prefix, pending, spare_rows, schedule)) return false;
    Schedule::Run& added = schedule.runs.back();
    spare_rows -= added.rows.size();
    if (added.rows.size() == std::ssize(pending)) added.completed = &prefix;
  }
  const auto own = find_run();
  if (own_length(request) == 0 && own != schedule.runs.end() &&
      own->completed == request.parent.get()) {
    schedule.draws.push_back({&request, own->completed});
  }
  return true;
}

bool Scheduler::continue_request(Request& request, int64_t& spare_rows, Schedule& schedule) {
  const bool has_turn = request.version == schedule.version;
  if (own_length(request) == 0) {
    request.parent->used_at = step_;
    if (has_turn) schedule.draws.push_back({&request, request.parent.get()});
    return true;
  }
  const bool has_own_row = is_decoding(request);
  use_state(request, schedule);
  if (!has_turn || (!has_own_row && spare_rows == 0)) return true;
  if (!run(request, pending_tokens(request), has_own_row ? 1 : spare_rows, schedule)) return false;
  const Range rows = schedule.runs.back().rows;
  if (!has_own_row) spare_rows -= rows.size();
  if (own_length_run(request) + rows.size() == own_length(request)) {
    schedule.draws.push_back({&request, nullptr, rows.end - 1, request.trajectory.size()});
  }
  return true;
}

Schedule Scheduler::schedule() {
  ++step_;
  const auto [running, next] = admit();
  if (running.empty()) return {};
  const auto mark_awaited = [&](const Sequence* waiting) {
    for (; waiting != nullptr && !waiting->state && waiting->parent;
         waiting = waiting->parent.get()) {
      waiting->parent->awaited_at = step_;
    }
  };
  std::ranges::for_each(running, mark_awaited);
  mark_awaited(next);  // so that its prompt is not taken for idle

  Schedule schedule{next_version(running)};
  int64_t spare_rows = limits_.rows - std::ranges::count_if(running, [&](const Request* request) {
                         return request->version == schedule.version && is_decoding(*request);
                       });
  // Oldest first. A request whose version must wait still marks its state as used, so that no
  // younger one evicts it. Once one finds no memory, none that is younger has any to run in.
  for (Request* request : running) {
    const bool prompt_ready = request->state || request->parent->last_hidden;
    if (!(prompt_ready ? continue_request(*request, spare_rows, schedule)
                       : prefill_prompt(*request, spare_rows, schedule))) {
      break;
    }
  }
  return schedule;
}

void Scheduler::advance(const Schedule& schedule) {
  for (const Schedule::Run& run : schedule.runs) run.sequence->state->advance(run.rows.size());
}

void Scheduler::discard(const Schedule& schedule) {
  for (const Schedule::Run& run : schedule.runs) {
    run.sequence->state = nullptr;
    if (run.completed != nullptr) run.completed->last_hidden = {};
  }
}

}  // namespace zerodrift
