#include "serve/service.h"

#include <algorithm>

#include "base/float_mode.h"
#include "generate/group_sampler.h"
#include "plan/workload.h"

namespace zerodrift {
namespace {

// Nothing tells a waiting job that a publication is over, so it asks again this often.
constexpr std::chrono::milliseconds kPublicationPoll(2);

int64_t choices_of(const ServiceJob& job) { return std::ssize(job.prompts) * job.generations; }

// From the run's seed and the request alone. Equal requests take the seeds of one series in turn,
// so their order of arrival changes only which of them gets which. 53 bits survive any JSON reader.
int64_t unused_seed(int64_t run_seed, const ServiceJob& job, const Tokens& prompt,
                    const std::set<int64_t>& used) {
  Hasher hasher;
  const SamplingOptions& options = job.options;
  for (const int64_t value : {run_seed, options.seed, options.max_tokens, std::ssize(prompt),
                              std::ssize(options.stop_tokens)}) {
    hasher.add(value);
  }
  hasher.add(std::as_bytes(std::span(prompt)));
  hasher.add(std::as_bytes(std::span(options.stop_tokens)));
  for (const std::string& text : job.stop_strings) {
    hasher.add(std::ssize(text));
    hasher.add(text);
  }
  auto seed = static_cast<int64_t>(hasher.finish().low >> 12U);
  while (used.contains(seed)) ++seed;
  return seed;
}

}  // namespace

Service::Service(PolicyStore& policy, const MemoryPlan& plan, int64_t longest,
                 Preemption& preemption)
    : policy_(policy),
      preemption_(preemption),
      longest_(longest),
      sequences_(plan.service.value().sequences),
      generator_(policy.device(), policy.model(), policy.precision(), plan.service.value()) {
  policy.budget().reserve(plan.service_activations);
  thread_ = std::thread([this] { run(); });
}

Service::~Service() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Service::check(const ServiceJob& job) const {
  ZD_CHECK(choices_of(job) > 0 && job.options.max_tokens > 0 && job.inbox);
  ZD_CHECK(job.stop_strings.empty() || job.spellings);
  for (const Tokens& prompt : job.prompts) {
    check_prompt(prompt, spec(), "the prompt");
    if (job.options.max_tokens <= longest_ - std::ssize(prompt)) continue;
    fail("a prompt of {} tokens and a reply of up to {} pass max_model_len ({})", prompt.size(),
         job.options.max_tokens, longest_);
  }
  if (!job.episode) return;
  const auto episode = episodes_.find(*job.episode);
  if (episode == episodes_.end()) fail("the episode has ended");
  if (std::ssize(episode->second.seeds) + choices_of(job) > kMostAgentCalls) {
    fail("an episode may ask for at most {} replies", kMostAgentCalls);
  }
}

JobId Service::submit(ServiceJob job) {
  const auto shared = std::make_shared<const ServiceJob>(std::move(job));
  const std::lock_guard lock(mutex_);
  check(*shared);
  const JobId id = next_id_++;
  if (shared->episode) {
    start(id, shared, episodes_.at(*shared->episode).version);
  } else {
    waiting_.emplace(id, shared);
  }
  changed_.notify_all();
  return id;
}

void Service::start(JobId id, const std::shared_ptr<const ServiceJob>& job,
                    const std::shared_ptr<const Snapshot>& version) {
  for (int64_t choice = 0; choice < choices_of(*job); ++choice) {
    const int64_t place = choice / job->generations;
    const Tokens& prompt = job->prompts[place];
    SamplingOptions options = job->options;
    options.key = {kFreeStandingBatch, place, choice % job->generations};
    if (job->episode) {
      Episode& episode = episodes_.at(*job->episode);
      options.filter = episode.run.filter;
      options.key = episode.run.key;
      if (!job->recorded_finished)
        options.seed = unused_seed(episode.run.seed, *job, prompt, episode.seeds);
      episode.seeds.insert(options.seed);
      Unaccepted& entry = unaccepted_.try_emplace(id, Unaccepted{*job->episode}).first->second;
      entry.calls.push_back({prompt, options.seed});
    }
    const RequestId request = generator_.submit(prompt, options, version);
    if (job->episode) generator_.hold_prompt(*job->episode, request);
    running_.emplace(request, Choice{job, {id, choice, version->version}});
  }
}

void Service::start_waiting() {
  while (!waiting_.empty() && std::ssize(running_) < sequences_) {
    const auto [id, job] = *waiting_.begin();
    try {
      const std::shared_ptr<const Snapshot> version = policy_.versions().try_snapshot();
      if (!version) return;
      start(id, job, version);
      waiting_.erase(id);
    } catch (const std::exception& error) {
      drop(id, error.what());
    }
  }
}

// With an empty `error`, the client is told nothing.
void Service::drop(JobId id, const std::string& error) {
  std::shared_ptr<const ServiceJob> job;
  if (auto entry = waiting_.extract(id)) job = entry.mapped();
  std::erase_if(running_, [&](const auto& entry) {
    const auto& [request, choice] = entry;
    if (choice.output.job != id) return false;
    job = choice.job;
    generator_.abort(request);
    return true;
  });
  if (const auto entry = unaccepted_.extract(id)) {
    const auto& [episode, calls] = entry.mapped();
    for (const AgentCall& call : calls) episodes_.at(episode).seeds.erase(call.seed);
  }
  if (!job || error.empty()) return;
  job->inbox->put({.job = id, .finish = Finish::kError, .error = error});
  job->inbox->wake();
}

void Service::abort(JobId id) {
  const std::lock_guard lock(mutex_);
  drop(id, "");
}

void Service::accept(JobId id) {
  const std::lock_guard lock(mutex_);
  const auto entry = unaccepted_.extract(id);
  if (!entry) fail("the episode has ended");
  for (AgentCall& call : entry.mapped().calls) {
    ZD_CHECK(call.length > 0);
    episodes_.at(entry.mapped().episode).calls.push_back(std::move(call));
  }
}

int64_t Service::choices() const {
  const std::lock_guard lock(mutex_);
  int64_t count = std::ssize(running_);
  for (const auto& [id, job] : waiting_) count += choices_of(*job);
  return count;
}

EpisodeId Service::open_episode(std::shared_ptr<const Snapshot> version,
                                const SamplingOptions& run) {
  const std::lock_guard lock(mutex_);
  episodes_.emplace(next_id_, Episode{std::move(version), run});
  return next_id_++;
}

std::vector<AgentCall> Service::close_episode(EpisodeId id) {
  const std::lock_guard lock(mutex_);
  std::vector<JobId> jobs;
  for (const auto& [job, entry] : unaccepted_) {
    if (entry.episode == id) jobs.push_back(job);
  }
  for (const JobId job : jobs) drop(job, "the episode has ended");
  generator_.release_prompt(id);
  return std::move(episodes_.extract(id).mapped().calls);
}

void Service::take_output(RequestOutput output) {
  const auto found = running_.find(output.id);
  if (found == running_.end()) return;
  Choice& choice = found->second;
  const ServiceJob& job = *choice.job;
  if (output.status == RequestStatus::kFailed) {
    return drop(choice.output.job, "the model's logits are not finite");
  }
  const int32_t token = output.token.token;
  choice.output.tokens.push_back({output.token, std::move(output.alternatives)});
  Finish& finish = choice.output.finish;
  if (!job.stop_strings.empty() && token < std::ssize(*job.spellings) &&
      completes_stop_string(job.stop_strings, (*job.spellings)[token], choice.tail)) {
    finish = Finish::kStopString;
    if (!output.trajectory) output.trajectory = generator_.abort(output.id);
    output.trajectory.value().finished = true;
  } else if (output.trajectory) {
    finish = output.trajectory->finished ? Finish::kStopToken : Finish::kLength;
  }
  if (finish == Finish::kNotYet && !job.streams) return;
  job.inbox->put(choice.output);
  to_wake_.insert(job.inbox);
  choice.output.tokens.clear();
  if (!output.trajectory) return;
  if (job.episode) {
    AgentCall& call = unaccepted_.at(choice.output.job).calls[choice.output.choice];
    call.reply = std::move(*output.trajectory);
    call.reply.finished = job.recorded_finished.value_or(call.reply.finished);
    call.length = call.reply.size();
  }
  running_.erase(found);
}

void Service::run() {
  const StandardFloatMode mode;
  bool preempting = false;
  std::unique_lock lock(mutex_);
  while (!closing_) {
    start_waiting();
    const bool urgent = std::ranges::any_of(
        running_, [](const auto& entry) { return entry.second.job->episode.has_value(); });
    if (std::exchange(preempting, urgent) != urgent) preemption_.set_active(urgent);
    if (running_.empty()) {
      waiting_.empty() ? changed_.wait(lock)
                       : static_cast<void>(changed_.wait_for(lock, kPublicationPoll));
      continue;
    }
    lock.unlock();
    StepOutput step;
    std::string failure;
    try {
      const MemoryBudget::Lease memory = policy_.budget().use_reserve();
      step = generator_.step();
    } catch (const std::exception& error) {
      failure = fmt::format("sampling failed: {}", error.what());
    }
    lock.lock();
    while (!failure.empty() && !running_.empty())
      drop(running_.begin()->second.output.job, failure);
    for (RequestOutput& output : step.requests) take_output(std::move(output));
    for (const std::shared_ptr<Inbox>& inbox : std::exchange(to_wake_, {})) inbox->wake();
  }
}

}  // namespace zerodrift
