#include "support/background.h"

#include <unistd.h>

#include <fstream>
#include <string>
#include <thread>
#include <utility>

namespace zerodrift::test {

Background::Background(std::function<void()> work)
    : result_(std::async(std::launch::async, [this, work = std::move(work)] {
        const std::shared_ptr<void> at_end(nullptr, [this](void*) { ended_ = true; });
        thread_id_ = gettid();
        work();
      })) {}

bool Background::blocks() const {
  for (; !ended_; std::this_thread::yield()) {
    std::string status;
    std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread_id_) + "/stat"), status);
    if (status.find(") S ") != std::string::npos) break;
  }
  return !ended_;
}

}  // namespace zerodrift::test
