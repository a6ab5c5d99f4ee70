#include "executor/turn_broker.h"

#include <chrono>
#include <utility>

#include "base/float_mode.h"
#include "base/stop.h"
#include "comm/process_group.h"
#include "executor/episode_start.h"

namespace zerodrift {
namespace {

// A stop is only a flag, and a sampler's team may have work for it, so no wait is longer.
constexpr std::chrono::milliseconds kLongestWait(10);

}  // namespace

TurnBroker::TurnBroker(Environment& environment, const ModelSpec& spec, Communicator& communicator,
                       const Batch& batch, std::function<bool()> cancelled)
    : environment_(environment),
      spec_(spec),
      batch_(batch),
      cancelled_(std::move(cancelled)),
      rooms_(batch.groups * batch.generations),
      inboxes_(batch.samplers.end) {
  for (int rank = std::max(static_cast<int>(batch.samplers.begin), 1); rank < batch.samplers.end;
       ++rank) {
    servers_.emplace_back([this, &communicator, rank] { serve(communicator, rank); });
  }
}

void TurnBroker::serve(Communicator& communicator, int rank) {
  while (true) {
    auto report = decode<TurnReport>(receive_bytes(communicator, rank, Channel::kTurns));
    if (report.closed) return;
    send_bytes(communicator, rank, encode(exchange(rank, std::move(report))), Channel::kTurns);
  }
}

void TurnBroker::note_failure(std::exception_ptr failure) {
  const std::lock_guard lock(mailbox_->mutex);
  if (!failure_) failure_ = std::move(failure);
}

void TurnBroker::pass_on(int rank, std::vector<Turn> turns) {
  const auto& [samplers, groups, size] = batch_;
  {
    const std::lock_guard lock(mailbox_->mutex);
    if (failure_ || turns.empty()) return;
    for (Turn& turn : turns) {
      const int64_t group = turn.episode / size * samplers.size() + rank - samplers.begin;
      turn.episode = group * size + turn.episode % size;
      rooms_[turn.episode] = turn.room;
    }
  }
  const std::lock_guard one_at_a_time(stepping_);
  const StandardFloatMode mode;
  environment_.step(turns, [mailbox = mailbox_](Feedback feedback) {
    const std::lock_guard lock(mailbox->mutex);
    mailbox->arrived.push_back(std::move(feedback));
    mailbox->changed.notify_all();
  });
}

void TurnBroker::deliver(Feedback feedback) {
  const auto& [samplers, groups, size] = batch_;
  const int64_t episode = feedback.episode;
  if (!feedback.error.empty()) throw RunError(feedback.error);
  const std::optional<int64_t> room = episode >= 0 && episode < std::ssize(rooms_)
                                          ? std::exchange(rooms_[episode], std::nullopt)
                                          : std::nullopt;
  if (!room)
    fail<RunError>("the environment replied to episode {}, which awaits no reply", episode);
  if (std::ssize(feedback.tokens) > *room) {
    fail<RunError>("the environment fed episode {} with {} tokens, but it has room for {}", episode,
                   feedback.tokens.size(), *room);
  }
  if (!feedback.tokens.empty()) {
    check_environment_tokens(feedback.tokens, spec_,
                             fmt::format("what was fed to episode {}", episode));
  }
  const int64_t group = episode / size;
  feedback.episode = group / samplers.size() * size + episode % size;
  inboxes_[samplers.begin + group % samplers.size()].push_back(std::move(feedback));
}

TurnAnswer TurnBroker::exchange(int rank, TurnReport report) {
  try {
    if (cancelled_ && cancelled_()) throw Stopped();
    pass_on(rank, std::move(report.turns));
    std::unique_lock lock(mailbox_->mutex);
    const auto has_news = [&] {
      for (Feedback& one : std::exchange(mailbox_->arrived, {})) deliver(std::move(one));
      return failure_ || !inboxes_[rank].empty();
    };
    if (!has_news() && report.idle) mailbox_->changed.wait_for(lock, kLongestWait, has_news);
    return {std::exchange(inboxes_[rank], {}), failure_ != nullptr};
  } catch (...) {
    note_failure(std::current_exception());
    return {.cancelled = true};
  }
}

void TurnBroker::check() const {
  const std::lock_guard lock(mailbox_->mutex);
  if (failure_) std::rethrow_exception(failure_);
}

TurnLine::~TurnLine() {
  if (communicator_.rank() == 0) return;
  send_bytes(communicator_, 0, encode(TurnReport{.closed = true}), Channel::kTurns);
}

TurnAnswer TurnLine::exchange(TurnReport report) {
  if (communicator_.rank() == 0) return broker_->exchange(0, std::move(report));
  send_bytes(communicator_, 0, encode(report), Channel::kTurns);
  return decode<TurnAnswer>(receive_bytes(communicator_, 0, Channel::kTurns));
}

}  // namespace zerodrift
