// The parts of a checkpoint that the learners write and read.
#include <chrono>

#include "base/progress.h"
#include "executor/executor.h"
#include "policy/model_files.h"

namespace zerodrift {
namespace {

WrittenFiles joined(const std::vector<WrittenFiles>& parts) {
  WrittenFiles all;
  for (const auto& [index, digests] : parts) {
    all.index.insert(all.index.end(), index.begin(), index.end());
    all.digests.insert(all.digests.end(), digests.begin(), digests.end());
  }
  return all;
}

}  // namespace

void Executor::check_shared_folder(const Path& folder) {
  if (learners().size() == 1) return;
  // The name is new each time, so that no network file system answers from a cache.
  const Path token =
      std::filesystem::absolute(folder) /
      fmt::format(".reach-{}", std::chrono::system_clock::now().time_since_epoch().count());
  write_file(token, "");
  const std::vector<int> found = workers_.call(learners(), rpc::FindFile{token.string()});
  std::filesystem::remove(token);
  for (size_t rank = 0; rank < found.size(); ++rank) {
    if (found[rank] != 0) continue;
    fail(
        "rank {} does not see the output_dir {} as rank 0 does; every learner writes a part of "
        "each checkpoint, so it must be on a shared file system",
        rank, token.parent_path().string());
  }
}

// PEFT reads an adapter from one file only, so that passes through rank 0.
std::vector<FileDigest> Executor::write_weights(const Path& folder) {
  const PolicyStore& policy = context_.policy;
  if (learners().size() == 1 || context_.model().adapters()) {
    save_policy(policy, folder, false);
    return {};
  }
  const Activity saving("saving");
  policy.check_published();
  const rpc::WriteModelShard request{std::filesystem::absolute(folder).string()};
  const WrittenFiles written = joined(workers_.call(learners(), request));
  write_tensor_index(folder, "model", written.index);
  write_config(folder, context_.model(), false);
  policy.companions().copy_to(folder, false);
  return written.digests;
}

std::vector<FileDigest> Executor::write_moments(const Path& folder) {
  context_.policy.check_published();
  const rpc::WriteMoments request{std::filesystem::absolute(folder).string()};
  const WrittenFiles written = joined(workers_.call(learners(), request));
  if (!context_.alone()) write_tensor_index(folder, kMomentsName, written.index);
  return written.digests;
}

void Executor::read_moments(const Path& folder, bool with_reference) {
  workers_.call(learners(),
                rpc::ReadMoments{std::filesystem::absolute(folder).string(), with_reference});
}

}  // namespace zerodrift
