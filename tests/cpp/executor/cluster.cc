#include "executor/cluster.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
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
  explicit Switchboard(int size) : open_(size), ended_(size), wake_(size) {}

  void exchange(int rank, std::span<const Message> sends, std::span<const Message> receives) {
    std::unique_lock lock(mutex_);
    if (!reason_.empty()) throw Aborted();
    for (const Message& message : sends) post(rank, message.peer, true, message.bytes);
    for (const Message& message : receives) post(message.peer, rank, false, message.bytes);
    detect_deadlock();
    wake_[rank].wait(lock, [&] { return open_[rank] == 0 || !reason_.empty(); });
    if (open_[rank] > 0) throw Aborted();
  }

  void abort(const std::string& reason) {
    const std::lock_guard lock(mutex_);
    end_job(reason);
  }

  void leave(int rank) {
    const std::lock_guard lock(mutex_);
    ended_[rank] = true;
    detect_deadlock();
  }

  const std::string& reason() const { return reason_; }

 private:
  struct Line {
    std::deque<std::span<std::byte>> sends;
    std::deque<std::span<std::byte>> receives;
  };

  void post(int from, int to, bool sending, std::span<std::byte> bytes) {
    ZD_CHECK(from != to);
    if (bytes.empty()) return;
    Line& line = lines_[{from, to}];
    (sending ? line.sends : line.receives).push_back(bytes);
    ++open_[sending ? from : to];
    if (line.sends.empty() || line.receives.empty() || !reason_.empty()) return;
    if (line.sends.front().size() != line.receives.front().size()) {
      return end_job(fmt::format("ranks {} and {} disagree on a message's size", from, to));
    }
    std::ranges::copy(line.sends.front(), line.receives.front().begin());
    line.sends.pop_front();
    line.receives.pop_front();
    for (const int rank : {from, to}) {
      if (--open_[rank] == 0) wake_[rank].notify_one();
    }
  }

  void detect_deadlock() {
    for (size_t rank = 0; rank < open_.size(); ++rank) {
      if (open_[rank] == 0 && !ended_[rank]) return;
    }
    if (std::ranges::count(ended_, false) > 0) end_job("deadlock");
  }

  void end_job(const std::string& reason) {
    if (reason_.empty()) reason_ = reason;
    for (std::condition_variable& wake : wake_) wake.notify_all();
  }

  std::mutex mutex_;
  std::map<std::pair<int, int>, Line> lines_;
  std::vector<int> open_;  // by rank, its messages that have not met their match
  std::vector<bool> ended_;
  std::vector<std::condition_variable> wake_;
  std::string reason_;
};

class Extension : public Communicator {
 public:
  Extension(Switchboard& board, int rank, int size, const Tampering& tampering, Communicator& side)
      : board_(board), rank_(rank), size_(size), tampering_(tampering), side_(side) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  int local_size() const override { return size_; }

  void exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    const auto deliver = [&] { board_.exchange(rank_, sends, receives); };
    tampering_ ? tampering_(rank_, receives, deliver) : deliver();
  }

  Communicator& side_channel() override { return side_; }

  [[noreturn]] void abort(const std::string& reason) override {
    board_.abort(fmt::format("rank {}: {}", rank_, reason));
    throw Aborted();
  }

 private:
  Switchboard& board_;
  int rank_;
  int size_;
  const Tampering& tampering_;
  Communicator& side_;
};

// The side channel's messages, which are buffered.
struct PostOffice {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<std::pair<int, int>, std::deque<std::vector<std::byte>>>
      boxes;  // by sender and receiver
};

class SideChannel : public Communicator {
 public:
  SideChannel(PostOffice& office, int rank, int size) : office_(office), rank_(rank), size_(size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  int local_size() const override { return size_; }
  Communicator& side_channel() override { return *this; }
  [[noreturn]] void abort(const std::string& reason) override { throw RunError(reason); }

  void exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    std::unique_lock lock(office_.mutex);
    for (const auto& [peer, bytes] : sends)
      office_.boxes[{rank_, peer}].emplace_back(bytes.begin(), bytes.end());
    office_.changed.notify_all();
    for (const auto& [peer, bytes] : receives) {
      auto& box = office_.boxes[{peer, rank_}];
      office_.changed.wait(lock, [&] { return !box.empty(); });
      ZD_CHECK(box.front().size() == bytes.size());
      std::ranges::copy(box.front(), bytes.begin());
      box.pop_front();
    }
  }

 private:
  PostOffice& office_;
  int rank_;
  int size_;
};

}  // namespace

std::string run_ranks(int size, const std::function<void(int rank)>& body,
                      const Tampering& tampering) {
  Switchboard board(size);
  PostOffice office;
  std::vector<std::jthread> threads(size);
  for (int rank = 0; rank < size; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      SideChannel side(office, rank, size);
      set_world_of_this_thread(std::make_shared<Extension>(board, rank, size, tampering, side));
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

Outcome train_on(const Split& split, const Job& job, bool resume) {
  if (split.ranks == 1) return resume ? job.resume() : job.train();
  std::vector<Outcome> outcomes(split.ranks);
  const std::string aborted = run_ranks(split.ranks, [&](int rank) {
    Trainer trainer(job.model, split.applied_to(job.options), job.dataset);
    outcomes[rank] = resume ? trainer.resume(job.callbacks) : trainer.train(job.callbacks);
  });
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
