// Requests of every kind, thrown at one generator at random times.
#include <gtest/gtest.h>

#include <deque>
#include <mutex>
#include <thread>

#include "generate/generator.h"
#include "sources/rollouts/parity_check.h"
#include "support/background.h"
#include "support/dice.h"
#include "support/models.h"
#include "support/rig.h"

namespace zerodrift::test {
namespace {

constexpr int64_t kLongest = 290;  // five pages

// A request, with what its environment answers. The answers depend on the request alone.
struct Episode {
  Tokens answer(const Trajectory& so_far) const {
    Dice dice(options.key[0] * 1000 + so_far.size());
    const int64_t room = options.max_tokens - so_far.size() - 1;
    return dice.indices(std::min(room, dice.pick<int64_t>({0, 1, 7, 70})), kTinyVocabulary);
  }

  Tokens prompt;
  SamplingOptions options;
  int64_t version = 0;
  std::optional<Trajectory> result;
  bool aborted = false;
};

Episode random_episode(Dice& dice, const Tokens& common, int64_t key) {
  Tokens prompt(common.begin(), common.begin() + dice.pick({0, 64, 100, 130}));
  for (const int32_t token : dice.indices(dice.pick({0, 0, 1, 40}), kTinyVocabulary)) {
    prompt.push_back(token);
  }
  if (prompt.empty()) prompt = {5};
  return {prompt,
          {.filter = {dice.pick<int64_t>({kTinyVocabulary, 30}), dice.pick({1.0F, 0.6F}),
                      dice.pick<int64_t>({0, 0, 1, 9}), dice.pick({1.0, 1.0, 0.8}),
                      dice.pick({0.0F, 0.0F, 0.1F})},
           .max_tokens = dice.pick({1, 2, 30, 120}),
           .stop_tokens = dice.pick<std::vector<int64_t>>({{}, {2}, {2, 3, 4}}),
           .park_at_stop = dice.flip(),
           .seed = dice.between(0, 3),
           .key = {key}}};
}

void perturb(WeightEditor& editor) {
  for (const std::string& name : editor.names()) {
    for (float& value : editor.tensor(name)) value *= 1.125F;
  }
}

// The clients' side of a generator: each call of act() does one random thing to it.
class Clients {
 public:
  static constexpr int64_t kEpisodes = 28;

  Clients(Rig& rig, Generator& generator, int64_t seed)
      : rig_(rig),
        generator_(generator),
        dice_(seed),
        common_(dice_.indices(130, kTinyVocabulary)) {}

  void act() {
    const std::lock_guard lock(mutex_);
    const double choice = dice_.uniform();
    if (choice < 0.3 && std::ssize(episodes) < kEpisodes) {
      if (std::ssize(episodes) == kEpisodes / 2) rig_.edit(perturb);
      Episode& episode =
          episodes.emplace_back(random_episode(dice_, common_, std::ssize(episodes)));
      episode.version = rig_.store.version();
      generator_.submit(episode.prompt, episode.options, rig_.store.snapshot());
    } else if (choice > 0.99 && !episodes.empty() && aborts < kEpisodes / 4) {
      const RequestId id = dice_.between(0, std::ssize(episodes) - 1);
      if (std::optional<Trajectory> partial = generator_.abort(id)) {
        episodes[id].result = std::move(partial);
        episodes[id].aborted = true;
        ++aborts;
      }
    } else if (choice > 0.85 && !parked_.empty()) {
      const auto [id, so_far] = std::move(parked_.front());
      parked_.pop_front();
      if (!episodes[id].aborted) generator_.feed(id, episodes[id].answer(so_far));
      ++feeds;
    }
  }

  void take(const StepOutput& step) {
    const std::lock_guard lock(mutex_);
    evictions += step.evictions;
    for (const RequestOutput& request : step.requests) {
      if (request.status == RequestStatus::kParked)
        parked_.emplace_back(request.id, *request.trajectory);
      if (request.status == RequestStatus::kDone) episodes[request.id].result = request.trajectory;
      EXPECT_NE(request.status, RequestStatus::kFailed);
    }
  }

  bool done() {
    const std::lock_guard lock(mutex_);
    return std::ranges::count_if(
               episodes, [](const Episode& one) { return one.result.has_value(); }) == kEpisodes;
  }

  std::deque<Episode> episodes;  // by RequestId
  int64_t aborts = 0;
  int64_t feeds = 0;
  int64_t evictions = 0;

 private:
  Rig& rig_;
  Generator& generator_;
  std::mutex mutex_;
  Dice dice_;
  Tokens common_;
  std::deque<std::pair<RequestId, Trajectory>> parked_;
};

Trajectory run_alone(const Rig& rig, const Episode& episode) {
  Generator generator(*rig.device, rig.model, rig.store.precision(),
                      {.rows = kLongest, .pages = 16, .positions = kLongest});
  const RequestId id = generator.submit(episode.prompt, episode.options, rig.store.snapshot());
  while (true) {
    for (const RequestOutput& request : generator.step().requests) {
      if (request.status == RequestStatus::kDone) return *request.trajectory;
      if (request.status == RequestStatus::kParked)
        generator.feed(id, episode.answer(*request.trajectory));
    }
  }
}

// `rig` has the episode's version, and has seen no other request.
void expect_as_alone_and_as_scored(const Rig& rig, const Episode& episode) {
  const Trajectory& result = *episode.result;
  const Trajectory alone = run_alone(rig, episode);
  if (episode.aborted) {
    ASSERT_LE(result.size(), alone.size());
    EXPECT_TRUE(std::equal(result.tokens.begin(), result.tokens.end(), alone.tokens.begin()));
  } else {
    EXPECT_TRUE(result == alone);
  }
  const rpc::Score request{episode.options.filter, {{0, episode.prompt, {result}}}};
  EXPECT_NO_THROW(check_logprobs(request.groups, rig.executor.score(request), episode.version));
}

// With `threaded`, the clients act while steps are running. Otherwise the seed fixes the timing
// too.
void throw_requests(int64_t seeds, bool threaded) {
  int64_t aborts = 0;
  int64_t feeds = 0;
  int64_t evictions = 0;
  for (int64_t seed = 0; seed < seeds; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Dice dice(-seed);
    const Path model =
        tiny_model(std::array{"llama", "mistral", "grug_moe", "qwen3_5_moe_text", "qwen2_moe",
                              "qwen3_next", "gpt_oss", "deepseek_v3"}[seed % 8]);
    const Options options{.dtype = dice.pick({"float32", "bfloat16"})};
    Rig rig(model, options, make_device("cpu", threaded ? 2 : 1));
    const int64_t sequences = dice.pick({1, 3, 12});
    Generator generator(*rig.device, rig.model, rig.store.precision(),
                        {.rows = sequences + dice.pick({0, 20, 200}),
                         .head_rows = dice.between(1, 12),
                         .sequences = sequences,
                         .prefixes = dice.between(2, 6),
                         .pages = dice.pick({5, 8, 40}),
                         .positions = kLongest,
                         .parked = dice.pick({0, 4})});
    Clients clients(rig, generator, seed);
    std::optional<Background> others;
    if (threaded) {
      others.emplace([&] {
        for (; !clients.done(); std::this_thread::yield()) clients.act();
      });
    }
    while (!clients.done()) {
      threaded ? std::this_thread::yield() : clients.act();
      clients.take(generator.step());
    }
    if (others) others->join();

    Rig calm(model, options);
    for (const Episode& episode : clients.episodes) {
      if (episode.version > calm.store.version()) calm.edit(perturb);
      expect_as_alone_and_as_scored(calm, episode);
    }
    EXPECT_EQ(calm.store.version(), 1);
    aborts += clients.aborts;
    feeds += clients.feeds;
    evictions += clients.evictions;
  }
  EXPECT_GT(std::min({aborts, feeds, evictions}), 0);
}

TEST(RandomRequests, EachEqualsItselfAloneAndTheLearnersScore) { throw_requests(24, false); }

TEST(ConcurrencyOfRequests, EachEqualsItselfAloneAndTheLearnersScore) { throw_requests(4, true); }

}  // namespace
}  // namespace zerodrift::test
