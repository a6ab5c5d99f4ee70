#include "ranks/rank.h"

#include <utility>

#include "io/options_json.h"
#include "model/adapter_files.h"
#include "ranks/delivery.h"
#include "sample/sampler.h"

namespace zerodrift {

// The other ranks, as one call of the sampler or the learner meets them. For a learner, it keeps
// the weights of one stage at a time.
class Rank::Colleagues : public Peers {
 public:
  enum class Role : uint8_t { kSampler, kLearner, kReference };

  Colleagues(Rank& rank, Role role)
      : rank_(rank),
        role_(role),
        experts_(role == Role::kSampler ? rank.sampler_experts_ : rank.learner_experts_),
        live_(rank.policy_.snapshot()),
        working_(*live_) {}

  Runtime runtime(const WorkLimits& limits) {
    return {rank_.device_, rank_.model_, working_, limits, nullptr, this};
  }

  int64_t position() const override { return rank_.rank_; }
  int64_t size() const override { return rank_.layout_.learners().size(); }
  int64_t most(int64_t own) override { return experts_ ? experts_->team().most(own) : own; }
  ExpertExchange* experts() override { return experts_ ? &*experts_ : nullptr; }

  void need(int64_t stage) override {
    if (std::exchange(stage_, stage) == stage) return;
    for (const ParameterId id : gathered_) working_.weights[id] = live_->weights[id];
    gathered_ = rank_.model_.parameters_of(stage);
    const RankLayout& layout = rank_.layout_;
    const bool reference = role_ == Role::kReference;
    rank_.policy_.with_master([&](const Master& master) {
      const Delivery delivery{
          .wants =
              [&](int rank, ParameterId id) {
                return rank_.model_.parameters()[id].trained && layout.learns_with(rank, id) &&
                       (reference || !layout.keeps(rank, id));
              },
          .source =
              [&](ParameterId id) { return reference ? rank_.reference_[id] : master.held(id); },
          .install = [&](auto ids,
                         auto values) { rank_.policy_.pack_anew(ids, values, working_.weights); }};
      delivery.run(gathered_, rank_.rank_, layout, rank_.model_.parameters(), rank_.device_,
                   rank_.gatherer_);
    });
  }

 private:
  Rank& rank_;
  Role role_;
  std::optional<ExpertTeam>& experts_;
  std::shared_ptr<const Snapshot> live_;
  Snapshot working_;
  std::optional<int64_t> stage_;
  std::vector<ParameterId> gathered_;
};

Rank::Rank(Communicator& communicator, const RankLayout& layout, PolicyStore& policy,
           const Options& options, const WorkLimits& limits, SamplerPlan plan_sampler)
    : communicator_(communicator),
      rank_(communicator.rank()),
      layout_(layout),
      policy_(policy),
      device_(policy.device()),
      model_(policy.model()),
      options_(options),
      limits_(limits),
      plan_sampler_(std::move(plan_sampler)),
      owned_(trained_in_name_order(model_.parameters())),
      gatherer_(communicator, device_),
      publisher_(communicator, device_) {
  std::erase_if(owned_, [&](ParameterId id) { return layout.owner(id) != rank_; });
  if (layout.learns(rank_) && layout.learner_parallel() > 1) {
    learner_experts_.emplace(communicator, device_, layout.learner_team(rank_));
  }
  if (layout.samples(rank_) && layout.sampler_parallel() > 1) {
    sampler_experts_.emplace(communicator, device_, layout.sampler_team(rank_));
  }
}

Bytes Rank::sample(std::span<const std::byte> arguments) {
  auto [options_text, stream, groups] = decode<std::string, Stream, std::vector<Group>>(arguments);
  const bool own_run = options_text.empty();
  const Options options = own_run ? options_ : options_from_json(Json::parse(options_text));
  Colleagues peers(*this, Colleagues::Role::kSampler);
  const Runtime runtime = peers.runtime(own_run ? limits_ : plan_sampler_(options, groups));
  const Rollout rollout = zerodrift::sample(runtime, options, std::move(groups), stream);
  return encode(rollout.policy_version, rollout.groups);
}

Bytes Rank::score(std::span<const std::byte> arguments) {
  const auto [reference, filter, groups] = decode<bool, Filter, std::vector<Group>>(arguments);
  Colleagues peers(*this, reference ? Colleagues::Role::kReference : Colleagues::Role::kLearner);
  return encode(zerodrift::score(peers.runtime(limits_), filter, groups));
}

Bytes Rank::learn(std::span<const std::byte> arguments) {
  auto [groups, examples] = decode<std::vector<Group>, std::vector<Example>>(arguments);
  for (size_t i = 0; i < groups.size(); ++i) examples[i].group = &groups[i];
  if (!std::exchange(gradients_clear_, false)) gradients_.value().clear();
  Colleagues peers(*this, Colleagues::Role::kLearner);
  const Lesson lesson = learn_share(peers.runtime(limits_), options_, examples, gradients_.value());
  return encode(lesson.scores, lesson.routers, lesson.work);
}

// The digests are taken here, of the very values that are packed.
Claims Rank::stage() {
  const Parameters& parameters = model_.parameters();
  Weights& weights = staged_.emplace(policy_.snapshot()->weights);
  Claims claims;
  policy_.with_master([&](const Master& master) {
    const Delivery delivery{
        .wants = [&](int rank, ParameterId id) { return layout_.samples_with(rank, id); },
        .source = [&](ParameterId id) { return master.held(id); },
        .install =
            [&](auto ids, auto values) {
              policy_.pack_anew(ids, values, weights);
              const std::vector<Digest> digests = tensor_digests(device_, values);
              for (size_t i = 0; i < ids.size(); ++i) claims.push_back({ids[i], digests[i]});
            }};
    std::vector<ParameterId> trained;
    for (ParameterId id = 0; id < std::ssize(parameters); ++id) {
      if (parameters[id].trained) {
        trained.push_back(id);
      } else if (layout_.samples_with(rank_, id)) {
        claims.push_back({id, master.digest_of(id)});
      }
    }
    delivery.run(trained, rank_, layout_, parameters, device_, publisher_);
  });
  return claims;
}

void Rank::begin_run() {
  optimizer_.reset();
  gradients_.emplace(communicator_, device_, model_, layout_);
  gradients_clear_ = true;
  optimizer_.emplace(device_, model_.parameters(), options_, owned_);
  if (options_.beta == 0 || !reference_.empty()) return;
  reference_.resize(model_.parameters().size());
  policy_.with_master([&](const Master& master) {
    for (const ParameterId id : owned_) {
      reference_[id] = device_.empty_like(master.held(id));
      device_.copy(master.held(id), reference_[id]);
    }
  });
}

Claims Rank::own_claims() {
  return policy_.with_master([&](const Master& master) {
    std::vector<Tensor> values;
    for (const ParameterId id : owned_) values.push_back(master.held(id));
    const std::vector<Digest> digests = tensor_digests(device_, values);
    Claims claims;
    for (size_t i = 0; i < owned_.size(); ++i) claims.push_back({owned_[i], digests[i]});
    return claims;
  });
}

Claims Rank::restore(const Path& folder) {
  optimizer_.value().read(folder);
  policy_.with_master([&](const Master& master) {
    if (model_.adapters()) {
      return read_adapter_weights(model_, folder,
                                  [&](ParameterId id, std::span<const float> values) {
                                    if (master.held(id)) device_.upload(values, master.held(id));
                                  });
    }
    const TensorFiles files(folder, "model");
    const Storage storage(model_, files);
    for (const ParameterId id : owned_) read_tensor(device_, storage, files, id, master.held(id));
  });
  return own_claims();
}

bool Rank::needs_others(Order order) const {
  if (order == Order::kSample) return sampler_experts_.has_value();
  return order == Order::kScore || order == Order::kLearn || order == Order::kStage;
}

Bytes Rank::execute(Order order, std::span<const std::byte> arguments) {
  switch (order) {
    case Order::kSample:
      return sample(arguments);
    case Order::kScore:
      return score(arguments);
    case Order::kLearn:
      return learn(arguments);
    case Order::kStage:
      return encode(stage());
    case Order::kSwitch: {
      const auto [accepted, version, digest] = decode<bool, int64_t, Digest>(arguments);
      if (!staged_) staged_ = policy_.snapshot()->weights;
      if (accepted)
        policy_.install({version, digest, precision_of(options_.dtype), std::move(*staged_)});
      staged_.reset();
      return {};
    }
    case Order::kLoaded:
      return policy_.with_master([&](const Master& master) {
        Claims claims;
        for (ParameterId id = 0; id < std::ssize(model_.parameters()); ++id) {
          if (master.digest_of(id) != Digest()) claims.push_back({id, master.digest_of(id)});
        }
        return encode(claims);
      });
    case Order::kBeginRun:
      begin_run();
      return {};
    case Order::kMeasureGradient:
      return encode(optimizer_.value().gradient_squares(gradients_.value()));
    case Order::kTryUpdate:
      return policy_.with_master([&](const Master& master) {
        const auto [norm, learning_rate, step] = decode<double, double, int64_t>(arguments);
        AdamW::Trial trial =
            optimizer_.value().try_step(master, gradients_.value(), norm, learning_rate, step);
        update_ = std::move(trial.update);
        return encode(trial.change_squares);
      });
    case Order::kCommitUpdate:
      policy_.edit_master(std::exchange(update_, {}).commit);
      gradients_clear_ = true;
      return encode(own_claims());
    case Order::kFetch:
      return policy_.with_master([&](const Master& master) {
        const auto [id, elements] = decode<ParameterId, Range>(arguments);
        return encode(device_.to_host(master.held(id).elements(elements)));
      });
    case Order::kFindFile: {
      std::error_code unreadable;
      return encode(std::filesystem::exists(decode<std::string>(arguments), unreadable));
    }
    case Order::kWriteMoments:
      return encode(optimizer_.value().write(decode<std::string>(arguments), rank_));
    case Order::kRestore:
      return encode(restore(decode<std::string>(arguments)));
    case Order::kCountBytes:
      return encode(Traffic{gatherer_.take_count(), gradients_ ? gradients_->take_count() : 0,
                            (learner_experts_ ? learner_experts_->take_count() : 0) +
                                (sampler_experts_ ? sampler_experts_->take_count() : 0),
                            publisher_.take_count()});
    case Order::kDone:
      break;
  }
  fail<std::logic_error>("internal error: no rank executes order {}", static_cast<int>(order));
}

}  // namespace zerodrift
