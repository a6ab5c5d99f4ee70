#include "executor/weights_worker.h"

#include <algorithm>
#include <set>
#include <utility>

#include "executor/weight_broadcast.h"
#include "policy/model_files.h"
#include "policy/weight_format.h"

namespace zerodrift {

WeightsWorker::WeightsWorker(const WorkerContext& context, PreparedUpdate& pending)
    : context_(context), pending_(pending), publication_transport_(context.transport()) {}

Claims WeightsWorker::handle(const rpc::ListLoaded& /*message*/) {
  return context_.policy.with_master([&](const MasterWeights& master) {
    Claims claims;
    for (ParameterId id = 0; id < std::ssize(context_.model().parameters()); ++id) {
      if (master.digest_of(id) != Digest()) claims.push_back({id, master.digest_of(id)});
    }
    return claims;
  });
}

// There is no room for a second set of master weights, so the files are read twice: here for their
// digests, and again by the commit.
Claims WeightsWorker::handle(const rpc::TryRestore& message) {
  const Parameters& parameters = context_.model().parameters();
  // Only apply_weight_update changes a frozen weight, and that needs the whole model in one
  // process.
  const auto may_change = [&](ParameterId id) {
    return parameters[id].trained ? context_.layout.owner(id) == context_.rank() : context_.alone();
  };
  Claims claims;
  std::set<ParameterId> changed;
  context_.policy.with_master([&](const MasterWeights& master) {
    read_saved_weights(context_.policy, message.folder, may_change,
                       [&](ParameterId id, const Tensor& value) {
                         const Digest digest = context_.device().digests({&value, 1}).front();
                         if (!parameters[id].trained && digest == master.digest_of(id)) return;
                         claims.push_back({id, digest});
                         changed.insert(id);
                       });
  });
  const auto load = [this, changed, folder = message.folder](MasterWeights& master) {
    // If reading fails half-way, no digest may vouch for what is left.
    for (const ParameterId id : changed) master.set_digest(id, {});
    const auto wanted = [&](ParameterId id) { return changed.contains(id); };
    read_saved_weights(context_.policy, folder, wanted, [&](ParameterId id, const Tensor& value) {
      master.held(id) ? context_.device().copy(value, master.held(id)) : master.hold(id, value);
    });
  };
  pending_ = {{changed.begin(), changed.end()}, load};
  return claims;
}

// Between ranks a transfer can fail, and the live version must then go on serving. So only a worker
// that is alone may write over it.
rpc::Done WeightsWorker::handle(const rpc::ReserveVersion& message) {
  changed_ = message.changed;
  std::vector<ParameterId> kept = changed_;
  std::erase_if(kept, [&](ParameterId id) { return !context_.layout.keeps(context_.rank(), id); });
  PolicyStore& policy = context_.policy;
  publication_.emplace(policy.versions(), policy.budget(), context_.device(),
                       context_.model().parameters(), kept, context_.alone());
  return {};
}

Claims WeightsWorker::handle(const rpc::CommitUpdate& /*message*/) {
  const PreparedUpdate update = std::exchange(pending_, {});
  return context_.policy.edit_master([&](MasterWeights& master) {
    update.commit(master);
    std::vector<Tensor> values;
    for (const ParameterId id : update.changed) values.push_back(master.held(id));
    master.rehash(update.changed, values);
    Claims claims;
    for (const ParameterId id : update.changed) claims.push_back({id, master.digest_of(id)});
    return claims;
  });
}

rpc::StageVersion::Reply WeightsWorker::handle(const rpc::StageVersion& /*message*/) {
  const RankLayout& layout = context_.layout;
  const int rank = context_.rank();
  Device& device = context_.device();
  const Weights& weights = publication_.value().open();
  rpc::StageVersion::Reply reply;
  context_.policy.with_master([&](const MasterWeights& master) {
    // What arrives from another rank is claimed by the digest of the very values that are packed.
    std::vector<bool> arrived(weights.size());
    const WeightBroadcast broadcast{
        .wants = [&](int receiver, ParameterId id) { return layout.keeps(receiver, id); },
        .source = [&](ParameterId id) { return master.held(id); },
        .install =
            [&](auto ids, auto values) {
              pack_weights(device, ids, values, weights);
              for (size_t i = 0; i < ids.size(); ++i) {
                if (layout.owner(ids[i]) == rank) continue;
                arrived[ids[i]] = true;
                reply.installed.push_back({ids[i], device.digests(values.subspan(i, 1)).front()});
              }
            },
        .on_send =
            [&](ParameterId id, const Tensor& sent) {
              if (sent.dtype() == DType::kFloat32) return;
              reply.sent_narrow.push_back({id, device.digests({&sent, 1}).front()});
            }};
    broadcast.run(changed_, context_, publication_transport_);
    for (ParameterId id = 0; id < std::ssize(weights); ++id) {
      if (!arrived[id] && layout.installs(rank, id)) {
        reply.installed.push_back({id, master.digest_of(id)});
      }
    }
  });
  return reply;
}

rpc::Done WeightsWorker::handle(const rpc::SwitchVersion& message) {
  if (message.accepted) publication_.value().go_live(message.version, message.digest);
  publication_.reset();
  pending_ = {};
  return {};
}

WrittenFiles WeightsWorker::handle(const rpc::WriteModelShard& message) {
  return context_.policy.with_master([&](const MasterWeights& master) {
    return with_digests(message.folder, write_model_shard(context_, master, message.folder));
  });
}

std::vector<float> WeightsWorker::handle(const rpc::FetchWeights& message) {
  return context_.policy.with_master([&](const MasterWeights& master) {
    return context_.device().to_host(master.held(message.id).elements(message.elements));
  });
}

void WeightsWorker::count_traffic(rpc::CountTraffic::Reply& sent) {
  sent.publication += publication_transport_.take_bytes_sent();
}

}  // namespace zerodrift
