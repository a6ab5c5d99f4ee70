#include "executor/cluster.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <sstream>
#include <thread>

#include "base/check.h"
#include "io/json.h"
#include "support/stand_ins.h"

namespace zerodrift::test {
namespace {

// Not a std::exception, so that the engine lets it pass as it would the end of a process.
struct Aborted {};

class Switchboard {
 public:
  explicit Switchboard(int size) : ranks_(size) {}

  void exchange(const Exchange& call) {
    std::unique_lock lock(mutex_);
    if (!reason_.empty()) throw Aborted();
    Waiter waiter;
    for (const Message& message : call.sends) {
      post({call.channel, call.rank, message.peer}, true, {message.bytes, &waiter});
    }
    for (const Message& message : call.receives) {
      post({call.channel, message.peer, call.rank}, false, {message.bytes, &waiter});
    }
    waiters_.insert(&waiter);
    if (call.channel == Channel::kMain) ranks_[call.rank].main.insert(&waiter);
    detect_deadlock();
    waiter.wake.wait(lock, [&] { return waiter.open == 0 || !reason_.empty(); });
    waiters_.erase(&waiter);
    ranks_[call.rank].main.erase(&waiter);
    if (waiter.open > 0) throw Aborted();
  }

  void abort(const std::string& reason) {
    const std::lock_guard lock(mutex_);
    end_job(reason);
  }

  void leave(int rank) {
    const std::lock_guard lock(mutex_);
    ranks_[rank].ended = true;
    detect_deadlock();
  }

  const std::string& reason() const { return reason_; }

 private:
  // A call of exchange().
  struct Waiter {
    int open = 0;  // its messages that have not met their match
    std::condition_variable wake;
  };
  struct Rank {
    std::set<Waiter*> main;  // those on the main channel
    bool ended = false;
  };
  struct Posted {
    std::span<std::byte> bytes;
    Waiter* waiter;
  };
  struct Line {
    std::deque<Posted> sends;
    std::deque<Posted> receives;
  };
  using Route = std::tuple<Channel, int, int>;

  void post(const Route& route, bool sending, const Posted& posted) {
    const auto [channel, from, to] = route;
    ZD_CHECK(from != to);
    if (posted.bytes.empty()) return;
    Line& line = lines_[route];
    (sending ? line.sends : line.receives).push_back(posted);
    ++posted.waiter->open;
    if (line.sends.empty() || line.receives.empty() || !reason_.empty()) return;
    const Posted send = line.sends.front();
    const Posted receive = line.receives.front();
    if (send.bytes.size() != receive.bytes.size()) {
      return end_job(fmt::format("ranks {} and {} disagree on a message's size", from, to));
    }
    std::ranges::copy(send.bytes, receive.bytes.begin());
    line.sends.pop_front();
    line.receives.pop_front();
    for (Waiter* waiter : {send.waiter, receive.waiter}) {
      if (--waiter->open == 0) waiter->wake.notify_one();
    }
  }

  // Only of the main channel: the others' threads come and go unseen.
  void detect_deadlock() {
    const auto is_stuck = [](const Rank& rank) {
      return rank.ended || std::ranges::any_of(rank.main, &Waiter::open);
    };
    if (std::ranges::all_of(ranks_, is_stuck) && !std::ranges::all_of(ranks_, &Rank::ended)) {
      end_job("deadlock");
    }
  }

  void end_job(const std::string& reason) {
    if (reason_.empty()) reason_ = reason;
    for (Waiter* waiter : waiters_) waiter->wake.notify_one();
  }

  std::mutex mutex_;
  std::map<Route, Line> lines_;
  std::vector<Rank> ranks_;
  std::set<Waiter*> waiters_;
  std::string reason_;
};

class Extension : public Communicator {
 public:
  Extension(Switchboard& board, int rank, int size, const Tampering& tampering)
      : board_(board), rank_(rank), size_(size), tampering_(tampering) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  int local_size() const override { return size_; }

  void exchange(Channel channel, std::span<const Message> sends,
                std::span<const Message> receives) override {
    const Exchange call{rank_, channel, sends, receives};
    const auto deliver = [&] { board_.exchange(call); };
    tampering_ ? tampering_(call, deliver) : deliver();
  }

  [[noreturn]] void abort(const std::string& reason) override {
    board_.abort(fmt::format("rank {}: {}", rank_, reason));
    throw Aborted();
  }

 private:
  Switchboard& board_;
  int rank_;
  int size_;
  const Tampering& tampering_;
};

}  // namespace

std::string run_ranks(int size, const std::function<void(int rank)>& body,
                      const Tampering& tampering) {
  Switchboard board(size);
  std::vector<std::jthread> threads(size);
  for (int rank = 0; rank < size; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      set_world_of_this_thread(std::make_shared<Extension>(board, rank, size, tampering));
      try {
        body(rank);
      } catch (const Aborted&) {  // NOLINT(bugprone-empty-catch): the board has the reason
      } catch (const std::exception& error) {
        board.abort(fmt::format("rank {} threw: {}", rank, error.what()));
      }
      board.leave(rank);
    });
  }
  threads.clear();
  return board.reason();
}

Options Split::applied_to(Options options) const {
  options.expert_parallel = expert_parallel;
  options.sampler_ranks = sampler_ranks;
  options.sampler_expert_parallel = sampler_expert_parallel;
  return options;
}

std::string Split::name() const {
  return fmt::format("{} ranks, expert_parallel {}, sampler_ranks {}, sampler_expert_parallel {}",
                     ranks, expert_parallel, sampler_ranks,
                     sampler_expert_parallel ? std::to_string(*sampler_expert_parallel) : "unset");
}

Outcome train_on(const Split& split, const Job& job, bool resume, const Tampering& tampering) {
  if (split.ranks == 1) return resume ? job.resume() : job.train();
  std::vector<Outcome> outcomes(split.ranks);
  const std::string aborted = run_ranks(
      split.ranks,
      [&](int rank) {
        Trainer trainer(job.model, split.applied_to(job.options), job.dataset);
        outcomes[rank] = resume ? trainer.resume(job.callbacks) : trainer.train(job.callbacks);
      },
      tampering);
  EXPECT_EQ(aborted, "");
  for (const Outcome& outcome : outcomes) {
    EXPECT_EQ(outcome.weights_digest, outcomes[0].weights_digest);
  }
  return outcomes[0];
}

std::string portable_record(const Job& job) {
  std::string text;
  std::istringstream lines(job.record());
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with("{")) {
      text += line + "\n";
      continue;
    }
    const Json metrics = Json::parse(line);
    for (const auto& [name, value] : metrics.items()) {
      if (name.starts_with("bytes_sent/") || name.starts_with("publication/")) continue;
      text += fmt::format("{} {}\n", name, value.dump());
    }
  }
  return text;
}

Path lopsided_snowball(int64_t active) {
  static const TempFolder kModels;
  Policy policy(tiny_model("grug_moe", Json{{"num_experts_per_tok", active}}.dump()));
  policy.apply_weight_update(1, [](WeightEditor& weights) {
    for (const std::string& name : weights.names()) {
      if (!name.ends_with("router.bias")) continue;
      weights.tensor(name)[0] = 200;
      weights.tensor(name)[1] = 100;
    }
  });
  Path folder = kModels / std::to_string(active);
  policy.save(folder);
  return folder;
}

}  // namespace zerodrift::test
