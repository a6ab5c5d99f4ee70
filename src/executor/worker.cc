#include "executor/worker.h"

#include <array>

namespace zerodrift {
namespace {

template <class Message>
Bytes decode_and_handle(Worker& worker, std::span<const std::byte> message) {
  return encode(worker.handle(decode<Message>(message)));
}

template <class... Message>
constexpr auto handlers_for(const std::tuple<Message...>* /*list*/) {
  return std::array{&decode_and_handle<Message>...};
}

}  // namespace

int Worker::handle(const rpc::FindFile& message) {
  std::error_code unreadable;
  return std::filesystem::exists(message.path, unreadable) ? 1 : 0;
}

rpc::CountTraffic::Reply Worker::handle(const rpc::CountTraffic& /*message*/) {
  rpc::CountTraffic::Reply sent;
  sampler_.count_traffic(sent);
  learner_.count_traffic(sent);
  weights_.count_traffic(sent);
  sent.repeated = context_.communicator.repeated_bytes.exchange(0);
  return sent;
}

rpc::PollStop::Reply Worker::handle(const rpc::PollStop& /*message*/) {
  return {context_.stop->requested(), context_.stop->signal()};
}

Bytes Worker::handle_encoded(size_t index, std::span<const std::byte> message) {
  static constexpr auto kHandlers = handlers_for(static_cast<const rpc::Messages*>(nullptr));
  return kHandlers.at(index)(*this, message);
}

bool Worker::is_collective(size_t index) const {
  if (index == rpc::index_of<rpc::Sample>()) return sampler_.shares_experts();
  return index == rpc::index_of<rpc::Score>() || index == rpc::index_of<rpc::Learn>() ||
         index == rpc::index_of<rpc::StageVersion>();
}

}  // namespace zerodrift
