// What rank 0 asks the other ranks after each step, and what it tells the user.
#include "base/text.h"
#include "executor/executor.h"

namespace zerodrift {

void Executor::measure_traffic(Metrics& metrics) {
  const auto replies = workers_.call(everyone(), rpc::CountTraffic{});
  for (size_t rank = 0; rank < replies.size(); ++rank) {
    const rpc::CountTraffic::Reply& sent = replies[rank];
    for (const auto& [name, bytes] : {std::pair("weights", sent.weights),
                                      {"gradients", sent.gradients},
                                      {"tokens", sent.tokens},
                                      {"publication", sent.publication},
                                      {"repeated", sent.repeated}}) {
      metrics.declare(fmt::format("bytes_sent/{}", name), Fold::kSum)
          .add(static_cast<double>(bytes));
    }
    if (sent.repeated == 0) continue;
    notices_.push_back(fmt::format(
        "{} that rank {} sent failed a checksum, and was sent again. No result is affected, but a "
        "link or a host's memory may be faulty.",
        format_bytes(sent.repeated), rank));
  }
}

// With one pack for each learner, the weights are gathered in one round.
void Executor::advise_packs(const Metrics& metrics) {
  const int64_t packs = learners().size();
  const double gradients = metrics.at("bytes_sent/gradients");
  const double weights = metrics.at("bytes_sent/weights");
  if (!unpacked_ || unpacked_->groups <= packs || gradients == 0) return;
  const auto [groups, rows] = *unpacked_;
  unpacked_.reset();
  const double packed = gradients * static_cast<double>(packs) / static_cast<double>(groups) +
                        weights / static_cast<double>(ceil_div(groups, packs));
  notices_.push_back(fmt::format(
      "Without pack_tokens, this step's {} groups sent {} of gradients and weights between the "
      "learners. With pack_tokens {} that would be about {}. It changes the order of sums, so a "
      "run cannot take it up on a resume.",
      groups, format_bytes(static_cast<int64_t>(gradients + weights)), ceil_div(rows, packs),
      format_bytes(static_cast<int64_t>(packed))));
}

void Executor::poll_stops() {
  StopFlag* own = context_.stop;
  if (own == nullptr || own->requested()) return;
  const auto replies = workers_.call(everyone(), rpc::PollStop{});
  for (size_t rank = 1; rank < replies.size(); ++rank) {
    if (!replies[rank].requested) continue;
    own->request(replies[rank].signal);
    notices_.push_back(fmt::format("Rank {} was told to stop.", rank));
    return;
  }
}

}  // namespace zerodrift
