// The three ways in which weights change: AdamW, a user's update and a restore. Each leaves a
// pending update with the workers, and ends in publish().
#include <algorithm>
#include <chrono>

#include "base/progress.h"
#include "executor/executor.h"
#include "model/adapter_config.h"

namespace zerodrift {
namespace {

constexpr int kMostPublications = 3;
constexpr const char* kAhead = "the learners are ahead of the last version that was published";
constexpr const char* kPartlyRead =
    "a checkpoint was only partly read; resume again, or build a new trainer";

void note_digests(const std::vector<Claims>& replies, MasterWeights& master) {
  for (const Claims& claims : replies) {
    for (const auto& [id, digest] : claims) master.set_digest(id, digest);
  }
}

}  // namespace

void Executor::verify_loaded_weights() {
  const Model& model = context_.model();
  const std::vector<Claims> loaded = workers_.call(everyone(), rpc::ListLoaded{});
  const Digest whole = context_.policy.edit_master([&](MasterWeights& master) {
    for (size_t rank = 0; rank < loaded.size(); ++rank) {
      for (const auto& [id, digest] : loaded[rank]) {
        if (master.digest_of(id) != Digest() && master.digest_of(id) != digest) {
          fail("the model differs between ranks: rank {} has other values in {}", rank,
               model.parameters()[id].name);
        }
        master.set_digest(id, digest);
      }
    }
    if (const Path& adapter = model.adapters().spec().folder; !adapter.empty()) {
      check_adapter_base(adapter, model, master.base_digest());
    }
    return master.digest();
  });
  if (context_.alone()) return;

  // No rank knew the whole model's digest when it loaded version 0.
  workers_.call(everyone(), rpc::ReserveVersion{});
  workers_.call(everyone(), rpc::SwitchVersion{true, 0, whole});
  context_.policy.edit_master([&](MasterWeights& master) {
    master.read_elsewhere([this](ParameterId id, int64_t first, std::span<float> out) {
      const Range owner = Range{0, 1}.shifted(context_.layout.owner(id));
      const rpc::FetchWeights request{id, {first, first + std::ssize(out)}};
      std::ranges::copy(workers_.call(owner, request)[0], out.begin());
    });
  });
}

// The owners still hold the new weights, so a publication that fails its check is sent again.
int64_t Executor::stage_and_verify(int64_t version) {
  for (int attempt = 1;; ++attempt) {
    std::vector<Claims> installed;
    Claims sent_narrow;
    for (rpc::StageVersion::Reply& reply : workers_.call(everyone(), rpc::StageVersion{})) {
      installed.push_back(std::move(reply.installed));
      sent_narrow.insert(sent_narrow.end(), reply.sent_narrow.begin(), reply.sent_narrow.end());
    }
    try {
      return context_.policy.with_master([&](const MasterWeights& master) {
        return verify_claims(installed, context_.layout, context_.model().parameters(), master,
                             sent_narrow);
      });
    } catch (const RunError& error) {
      if (attempt == kMostPublications) {
        fail<RunError>("version {} was not published in {} tries, and version {} still serves: {}",
                       version, attempt, context_.policy.version(), error.what());
      }
      notices_.push_back(fmt::format("Version {} is sent again, since {}.", version, error.what()));
    }
  }
}

// No worker switches until all of the new version has been verified on all of them.
Executor::Published Executor::publish(int64_t version, const std::vector<ParameterId>& changed,
                                      const char* if_unfinished) {
  using Clock = std::chrono::steady_clock;
  PolicyStore& policy = context_.policy;
  Published published;
  Clock::time_point start;
  try {
    workers_.call(everyone(), rpc::ReserveVersion{changed});
    policy.set_unpublished(if_unfinished);
    const std::vector<Claims> committed = workers_.call(learners(), rpc::CommitUpdate{});
    published.digest = policy.edit_master([&](MasterWeights& master) {
      note_digests(committed, master);
      return master.digest();
    });
    start = Clock::now();
    published.slices_verified = stage_and_verify(version);
  } catch (const std::exception&) {
    workers_.call(everyone(), rpc::SwitchVersion{false});
    throw;
  }
  workers_.call(everyone(), rpc::SwitchVersion{true, version, published.digest});
  policy.set_unpublished(nullptr);
  published.seconds = std::chrono::duration<double>(Clock::now() - start).count();
  return published;
}

// Each parameter's square comes from its owner, and is 0 in the others' replies.
double Executor::norm(const std::vector<std::vector<double>>& replies, const char* what) const {
  const Parameters& parameters = context_.model().parameters();
  std::vector<double> squares(parameters.size());
  for (const std::vector<double>& own : replies) {
    for (size_t id = 0; id < squares.size(); ++id) squares[id] += own[id];
  }
  try {
    return fold_norm(squares, parameters, what);
  } catch (const RunError& error) {
    throw UpdateRefused(error.what());
  }
}

Digest Executor::commit(const Commit& commit, Metrics& metrics) {
  Published published;
  context_.policy.as_update(commit.version, [&] {
    commit.last_check();
    const Activity updating("updating");
    const double gradient_norm =
        norm(workers_.call(learners(), rpc::MeasureGradient{}), "gradient");
    const rpc::TryUpdate update{gradient_norm, commit.learning_rate, commit.step};
    metrics.set("grad_norm", gradient_norm);
    metrics.set("update_l2", norm(workers_.call(learners(), update), "next value"));
    published = publish(commit.version, context_.model().trained_parameters(), kAhead);
  });
  if (!context_.alone()) {
    metrics.set("publication/slices_verified", static_cast<double>(published.slices_verified));
    metrics.set("publication/time", published.seconds);
    measure_traffic(metrics);
    advise_packs(metrics);
    poll_stops();
  }
  return published.digest;
}

void Executor::apply_weight_update(
    int64_t version, const std::function<PreparedUpdate(const MasterWeights&)>& prepare) {
  if (!context_.alone()) {
    fail("apply_weight_update needs the whole model, so it cannot be used with several ranks");
  }
  context_.policy.as_update(version, [&] {
    pending_ = context_.policy.with_master(prepare);
    publish(version, std::vector(pending_.changed), kAhead);
  });
}

void Executor::restore(const Path& folder, int64_t version, const std::string& digest) {
  const auto lock = context_.policy.lock();
  // A copy, for its digests; the tensors are shared, and left alone.
  MasterWeights saved =
      context_.policy.with_master([](const MasterWeights& master) { return master; });
  if (context_.model().adapters())
    check_adapter_base(folder, context_.model(), saved.base_digest());
  const std::vector<Claims> found =
      workers_.call(learners(), rpc::TryRestore{std::filesystem::absolute(folder).string()});
  note_digests(found, saved);
  if (saved.digest().hex() != digest) {
    fail("the weights in {} have the digest {}, not the recorded {}", folder.string(),
         saved.digest().hex(), digest);
  }
  std::vector<ParameterId> changed;
  for (const Claims& claims : found) {
    for (const Claim& claim : claims) changed.push_back(claim.id);
  }
  std::sort(changed.begin(), changed.end());
  const Published published = publish(version, changed, kPartlyRead);
  if (context_.alone()) return;
  workers_.call(everyone(), rpc::CountTraffic{});  // it is no step's traffic
  notices_.push_back(fmt::format("Version {} is published again, with {} expert slices verified.",
                                 version, published.slices_verified));
}

}  // namespace zerodrift
