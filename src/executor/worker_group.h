#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "executor/rpc_channel.h"

namespace zerodrift {

// All the workers of a job, reached by typed messages. In one process a message is a function call,
// which any thread may make. Among ranks it goes through the RpcChannel, from inside together().
class WorkerGroup {
 public:
  template <class Message>
  using Replies = std::vector<typename Message::Reply>;

  WorkerGroup(const WorkerContext& context, PreparedUpdate& pending)
      : policy_(context.policy), local_(context, pending) {
    if (!context.alone()) channel_.emplace(context.communicator, local_);
  }

  Worker& local() { return local_; }

  // Runs `lead` on rank 0, and returns its result on every rank.
  template <class Lead>
  auto together(const std::string& name, const Lead& lead) {
    if (!channel_) return lead();
    return decode<decltype(lead())>(channel_->together(name, [&] { return encode(lead()); }));
  }

  // Sends all of `ranks` the same message, and returns their replies in order.
  template <class Message>
  Replies<Message> call(Range ranks, const Message& message) {
    if (!channel_) return handle_locally(message);
    const auto lock = policy_.lock();
    const Bytes bytes = encode(message);
    return decoded<Message>(channel_->start(ranks, rpc::index_of<Message>(),
                                            [&](int) -> const Bytes& { return bytes; })());
  }

  // Sends each its own. The function returned gives the replies, once; see RpcChannel::start.
  template <class Message>
  std::function<Replies<Message>()> start(Range ranks,
                                          const std::function<Message(int rank)>& message) {
    if (!channel_) {
      return [replies = handle_locally(message(0))]() mutable { return std::move(replies); };
    }
    const auto lock = policy_.lock();
    const auto wait = channel_->start(ranks, rpc::index_of<Message>(),
                                      [&](int rank) { return encode(message(rank)); });
    return [wait] { return decoded<Message>(wait()); };
  }

 private:
  template <class Message>
  Replies<Message> handle_locally(const Message& message) {
    Replies<Message> replies;
    replies.push_back(local_.handle(message));
    return replies;
  }

  template <class Message>
  static Replies<Message> decoded(const std::vector<Bytes>& all) {
    Replies<Message> replies;
    for (const Bytes& bytes : all) replies.push_back(decode<typename Message::Reply>(bytes));
    return replies;
  }

  // Its lock is taken before the channel's. Rank 0's worker needs it inside the channel, and an
  // update holds it around several messages, so the other order could deadlock two threads.
  const PolicyStore& policy_;
  Worker local_;
  std::optional<RpcChannel> channel_;
};

}  // namespace zerodrift
