#include "ranks/director.h"

#include <chrono>
#include <utility>

#include "io/options_json.h"
#include "model/adapter_config.h"
#include "ranks/publication.h"

namespace zerodrift {
namespace {

// Each group has been scored by one rank, and is empty in the others' answers.
void pool(std::vector<GroupScores> part, std::vector<GroupScores>& all) {
  all.resize(part.size());
  for (size_t g = 0; g < part.size(); ++g) {
    if (!part[g].empty()) all[g] = std::move(part[g]);
  }
}

}  // namespace

void Director::take_stock() {
  const Model& model = policy_.model();
  const std::vector<Bytes> answers = command_.call(everyone(), Order::kLoaded);
  Digest digest;
  policy_.edit_master([&](Master& master) {
    for (size_t rank = 0; rank < answers.size(); ++rank) {
      for (const auto& [id, loaded] : decode<Claims>(answers[rank])) {
        if (master.digest_of(id) != Digest() && master.digest_of(id) != loaded) {
          fail("the model differs between ranks: rank {} has other values in {}", rank,
               model.parameters()[id].name);
        }
        master.set_digest(id, loaded);
      }
    }
    if (const Path& adapter = model.adapters().spec().folder; !adapter.empty()) {
      check_adapter_base(adapter, model, master.base_digest());
    }
    digest = master.digest();
    master.read_elsewhere([this](ParameterId id, int64_t first, std::span<float> out) {
      check_published();
      const Bytes request = encode(id, Range{first, first + std::ssize(out)});
      const Range owner = Range{0, 1}.shifted(layout_.owner(id));
      std::ranges::copy(decode<std::vector<float>>(command_.call(owner, Order::kFetch, request)[0]),
                        out.begin());
    });
  });
  command_.call(everyone(), Order::kSwitch, encode(true, int64_t{0}, digest));
}

void Director::begin_run(std::function<void(const std::string&)> on_notice) {
  on_notice_ = std::move(on_notice);
  command_.call(layout_.learners(), Order::kBeginRun);
}

void Director::check_published() const {
  if (!published_) fail<RunError>("the learners are ahead of the last version that was published");
}

// The samplers take the groups in turn.
std::function<Rollout()> Director::start_sampling(const std::string& options,
                                                  std::span<const Group> prompts, Stream stream) {
  const Range samplers = layout_.samplers();
  const auto answers = command_.start(samplers, Order::kSample, [&](int rank) {
    const int64_t first = rank - samplers.begin;
    std::vector<Group> own;
    for (int64_t g = first; g < std::ssize(prompts); g += samplers.size())
      own.push_back(prompts[g]);
    return encode(options, Stream{stream.batch, stream.first_prompt + first, samplers.size()}, own);
  });
  const Rollout empty{policy_.version(), policy_.digest().hex(),
                      std::vector<Group>(prompts.size())};
  return [answers, empty] {
    Rollout rollout = empty;
    const std::vector<Bytes> all = answers();
    for (size_t first = 0; first < all.size(); ++first) {
      auto [version, groups] = decode<int64_t, std::vector<Group>>(all[first]);
      ZD_CHECK(version == rollout.policy_version);
      for (size_t i = 0; i < groups.size(); ++i)
        rollout.groups[first + i * all.size()] = std::move(groups[i]);
    }
    return rollout;
  };
}

Rollout Director::generate(const Options& options, std::span<const Group> prompts, Stream stream) {
  return start_sampling(json_line(options_to_json(options)), prompts, stream)();
}

std::future<Sampled> Director::sample(std::vector<Group> prompts, int64_t batch,
                                      std::optional<int64_t> gated) {
  auto result = std::async(
      std::launch::deferred, [this, gated, finish = start_sampling("", prompts, {batch})] {
        Sampled sampled{finish()};
        if (gated) {
          const auto group = std::span<const Group>(sampled.rollout.groups).subspan(*gated, 1);
          sampled.drift = check_logprobs(
              group, score(token_filter(options_, policy_.model().spec()), group, false),
              sampled.rollout.policy_version);
        }
        return sampled;
      });
  if (layout_.samples(0)) result.wait();
  return result;
}

std::vector<GroupScores> Director::score(const Filter& filter, std::span<const Group> groups,
                                         bool reference) {
  check_published();
  std::vector<GroupScores> scores;
  for (const Bytes& answer :
       command_.call(layout_.learners(), Order::kScore, encode(reference, filter, groups))) {
    pool(decode<std::vector<GroupScores>>(answer), scores);
  }
  return scores;
}

std::vector<GroupScores> Director::score_reference(const Filter& filter,
                                                   std::span<const Group> groups) {
  return score(filter, groups, true);
}

Lesson Director::learn(std::span<const Example> examples) {
  check_published();
  std::vector<Group> groups;
  for (const Example& example : examples) groups.push_back(*example.group);
  Lesson lesson{.version = policy_.version()};
  for (const Bytes& answer :
       command_.call(layout_.learners(), Order::kLearn, encode(groups, examples))) {
    auto [scores, routers, work] =
        decode<std::vector<GroupScores>, RouterTotals, WorkCounts>(answer);
    pool(std::move(scores), lesson.scores);
    lesson.routers.merge(routers);
    lesson.work.add(work);
  }
  measure_lesson(options_, policy_.model().spec(), examples, lesson);
  return lesson;
}

// Each parameter's square comes from its owner, and is 0 in the others' answers.
double Director::norm(const std::vector<Bytes>& answers, const char* what) const {
  const Parameters& parameters = policy_.model().parameters();
  std::vector<double> squares(parameters.size());
  for (const Bytes& answer : answers) {
    const auto own = decode<std::vector<double>>(answer);
    for (size_t id = 0; id < squares.size(); ++id) squares[id] += own[id];
  }
  return fold_norm(squares, parameters, what);
}

Digest Director::adopt(const std::vector<Bytes>& answers) {
  Digest digest;
  policy_.edit_master([&](Master& master) {
    for (const Bytes& answer : answers) {
      for (const Claim& claim : decode<Claims>(answer)) master.set_digest(claim.id, claim.digest);
    }
    digest = master.digest();
  });
  return digest;
}

// The samplers build the new version beside the live one, and switch only once all of it has been
// verified on all of them.
int64_t Director::publish(int64_t version, Digest digest) {
  std::vector<Claims> claims;
  for (const Bytes& answer : command_.call(everyone(), Order::kStage))
    claims.push_back(decode<Claims>(answer));
  int64_t slices = 0;
  try {
    slices = policy_.with_master([&](const Master& master) {
      return verify_claims(claims, layout_, policy_.model().parameters(), master);
    });
  } catch (const RunError& error) {
    command_.call(everyone(), Order::kSwitch, encode(false, version, digest));
    fail<RunError>("version {} was not published, and version {} still serves: {}", version,
                   policy_.version(), error.what());
  }
  command_.call(everyone(), Order::kSwitch, encode(true, version, digest));
  published_ = true;
  return slices;
}

Digest Director::commit(const Commit& commit, Metrics& metrics) {
  commit.last_check();
  const Range learners = layout_.learners();
  const double gradient_norm = norm(command_.call(learners, Order::kMeasureGradient), "gradient");
  const Bytes step = encode(gradient_norm, commit.learning_rate, commit.step);
  metrics.set("grad_norm", gradient_norm);
  metrics.set("update_l2", norm(command_.call(learners, Order::kTryUpdate, step), "next value"));

  published_ = false;
  const Digest digest = adopt(command_.call(learners, Order::kCommitUpdate));
  const auto start = std::chrono::steady_clock::now();
  metrics.set("publication/slices_verified", static_cast<double>(publish(commit.version, digest)));
  metrics.set("publication/time",
              std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());

  for (const Bytes& answer : command_.call(everyone(), Order::kCountBytes)) {
    const auto sent = decode<Traffic>(answer);
    for (const auto& [name, bytes] : {std::pair("weights", sent.weights),
                                      {"gradients", sent.gradients},
                                      {"tokens", sent.tokens},
                                      {"publication", sent.publication}}) {
      metrics.declare(fmt::format("bytes_sent/{}", name), Fold::kSum)
          .add(static_cast<double>(bytes));
    }
  }
  return digest;
}

// The name is new each time, so that no network file system answers from a cache.
void Director::check_reach(const Path& folder) {
  const Path token =
      std::filesystem::absolute(folder) /
      fmt::format(".reach-{}", std::chrono::system_clock::now().time_since_epoch().count());
  write_file(token, "");
  const auto answers = command_.call(layout_.learners(), Order::kFindFile, encode(token.string()));
  std::filesystem::remove(token);
  for (size_t rank = 0; rank < answers.size(); ++rank) {
    if (decode<bool>(answers[rank])) continue;
    fail(
        "rank {} does not see the output_dir {} as rank 0 does; every learner writes a part of "
        "each checkpoint, so it must be on a shared file system",
        rank, token.parent_path().string());
  }
}

void Director::write_moments(const Path& folder) {
  check_published();
  TensorIndex index;
  const Bytes where = encode(std::filesystem::absolute(folder).string());
  for (const Bytes& answer : command_.call(layout_.learners(), Order::kWriteMoments, where)) {
    for (TensorIndexEntry& entry : decode<TensorIndex>(answer)) index.push_back(std::move(entry));
  }
  write_tensor_index(folder, kMomentsName, index);
}

void Director::restore(const Path& folder, int64_t version, const std::string& digest) {
  published_ = false;
  const Bytes where = encode(std::filesystem::absolute(folder).string());
  const Digest found = adopt(command_.call(layout_.learners(), Order::kRestore, where));
  if (found.hex() != digest) {
    fail("the weights in {} have the digest {}, not the recorded {}", folder.string(), found.hex(),
         digest);
  }
  const int64_t slices = publish(version, found);
  command_.call(everyone(), Order::kCountBytes);
  if (on_notice_) {
    on_notice_(fmt::format("Version {} is published again, with {} expert slices verified.",
                           version, slices));
  }
}

}  // namespace zerodrift
