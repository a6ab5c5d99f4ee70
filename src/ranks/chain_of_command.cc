#include "ranks/chain_of_command.h"

#include <algorithm>
#include <utility>

namespace zerodrift {
namespace {

enum class Status : uint8_t { kFine, kBadInput, kDrift, kFailed };

// A result, or an error, in a form that travels. `thrown` receives the error itself.
Bytes capture(const std::function<Bytes()>& body, std::exception_ptr* thrown = nullptr) {
  const auto failure = [&](Status status, const std::string& message) {
    if (thrown != nullptr) *thrown = std::current_exception();
    return encode(status, message, Bytes());
  };
  try {
    return encode(Status::kFine, std::string(), body());
  } catch (const InputError& error) {
    return failure(Status::kBadInput, error.what());
  } catch (const DriftError& error) {
    return failure(Status::kDrift, error.what());
  } catch (const std::exception& error) {
    return failure(Status::kFailed, error.what());
  }
}

// `rank` is named in an error, unless it is negative.
Bytes release(const Bytes& outcome, int64_t rank) {
  auto [status, message, result] = decode<Status, std::string, Bytes>(outcome);
  if (rank >= 0) message = fmt::format("on rank {}: {}", rank, message);
  if (status == Status::kBadInput) throw InputError(message);
  if (status == Status::kDrift) throw DriftError(message);
  if (status == Status::kFailed) throw RunError(message);
  return result;
}

}  // namespace

void agree(const Team& team, const std::function<void()>& body) {
  const std::vector<Bytes> outcomes = team.all_gather(capture([&] {
    body();
    return Bytes();
  }));
  const bool unanimous = std::count(outcomes.begin(), outcomes.end(), outcomes[0]) == team.size();
  for (int64_t i = 0; i < team.size(); ++i) release(outcomes[i], unanimous ? -1 : team.rank_at(i));
}

Bytes ChainOfCommand::outcome_of(Order order, std::span<const std::byte> arguments) {
  std::exception_ptr thrown;
  Bytes outcome = capture([&] { return rank_.execute(order, arguments); }, &thrown);
  if (thrown && rank_.needs_others(order)) {
    communicator_.abort(std::get<1>(decode<Status, std::string, Bytes>(outcome)));
  }
  return outcome;
}

void ChainOfCommand::collect(Pending& pending) {
  while (std::ssize(pending.outcomes) < pending.ranks.size()) {
    const auto rank = static_cast<int>(pending.ranks.begin + std::ssize(pending.outcomes));
    pending.outcomes.push_back(receive_bytes(communicator_, rank));
  }
}

std::function<std::vector<Bytes>()> ChainOfCommand::start(Range ranks, Order order,
                                                          const Arguments& arguments) {
  const std::lock_guard lock(mutex_);
  ZD_CHECK(depth_ > 0);
  // A rank takes no order until its answer to the last has been heard.
  if (pending_ && !pending_->ranks.within(ranks).empty())
    collect(*std::exchange(pending_, nullptr));
  for (auto rank = static_cast<int>(std::max<int64_t>(ranks.begin, 1)); rank < ranks.end; ++rank) {
    send_bytes(communicator_, rank, encode(order, arguments(rank)));
  }
  auto pending = std::make_shared<Pending>(Pending{ranks});
  if (ranks.begin == 0) {
    pending->outcomes.push_back(outcome_of(order, arguments(0)));
    collect(*pending);
  } else {
    if (pending_) collect(*pending_);
    pending_ = pending;
  }
  return [this, pending] {
    const std::lock_guard answering(mutex_);
    collect(*pending);
    std::vector<Bytes> answers;
    for (const Bytes& outcome : pending->outcomes) {
      answers.push_back(release(outcome, pending->ranks.begin + std::ssize(answers)));
    }
    return answers;
  };
}

std::vector<Bytes> ChainOfCommand::call(Range ranks, Order order, const Arguments& arguments) {
  return start(ranks, order, arguments)();
}

std::vector<Bytes> ChainOfCommand::call(Range ranks, Order order, const Bytes& arguments) {
  return call(ranks, order, [&](int) { return arguments; });
}

Bytes ChainOfCommand::serve(const std::string& name) {
  while (true) {
    const auto [order, arguments] = decode<Order, Bytes>(receive_bytes(communicator_, 0));
    if (order != Order::kDone) {
      send_bytes(communicator_, 0, outcome_of(order, arguments));
      continue;
    }
    const auto [led, outcome] = decode<std::string, Bytes>(arguments);
    if (led != name) {
      communicator_.abort(fmt::format(
          "it called {} while rank 0 called {}; every rank must make the same calls", name, led));
    }
    return release(outcome, -1);
  }
}

Bytes ChainOfCommand::together(const std::string& name, const std::function<Bytes()>& lead) {
  if (communicator_.rank() != 0) return serve(name);
  std::unique_lock lock(mutex_);
  ++depth_;
  lock.unlock();
  std::exception_ptr thrown;
  const Bytes outcome = capture(lead, &thrown);
  lock.lock();
  if (--depth_ == 0) {
    if (pending_) collect(*std::exchange(pending_, nullptr));
    for (int rank = 1; rank < communicator_.size(); ++rank) {
      send_bytes(communicator_, rank, encode(Order::kDone, encode(name, outcome)));
    }
  }
  if (thrown) std::rethrow_exception(thrown);
  return release(outcome, -1);
}

}  // namespace zerodrift
