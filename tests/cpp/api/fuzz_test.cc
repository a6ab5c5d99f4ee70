// Whatever a file or an option holds, the engine works or gives one of its own errors. Anything
// else that is thrown fails these tests, and the sanitizers watch for the rest.
#include <gtest/gtest.h>

#include "api/inspect.h"
#include "io/options_json.h"
#include "support/dice.h"
#include "support/job.h"
#include "support/tensor_files.h"

namespace zerodrift::test {
namespace {

const Json& odd_value(Dice& dice) {
  static const Json kValues = Json::parse(R"([null, true, false, 0, 1, 2, 3, -1, 0.5, 1e-300, 1e-30,
      1e30, 1e300, -1e300, 4097, 1073741824, 9223372036854775807, 18446744073709551615, "", "F16",
      "yarn", [], [0], [1e300], [-1, 5], [[1]], ["a"], {}, {"a": 1}])");
  return kValues[dice.between(0, std::ssize(kValues) - 1)];
}

// Replaces or removes one value, at any depth.
void mutate(Json& json, Dice& dice) {
  const auto child = std::next(json.begin(), dice.between(0, std::ssize(json) - 1));
  if (child->is_structured() && !child->empty() && dice.uniform() < 0.8) {
    mutate(*child, dice);
  } else if (dice.uniform() < 0.1) {
    json.erase(child);
  } else {
    *child = odd_value(dice);
  }
}

// Both outcomes must occur, or the mutations miss their mark.
void fuzz(const Json& original, int64_t rounds, const std::function<void(const Json&)>& use) {
  int64_t accepted = 0;
  for (int64_t seed = 0; seed < rounds; ++seed) {
    Dice dice(seed + 1000 * std::ssize(original));
    Json mutated = original;
    for (int64_t left = dice.between(1, 2); left > 0; --left) mutate(mutated, dice);
    try {
      use(mutated);
      ++accepted;
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): a clear refusal
    } catch (const RunError& error) {
      EXPECT_EQ(dynamic_cast<const DriftError*>(&error), nullptr) << error.what();
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what() << " for " << Json::diff(original, mutated).dump();
    }
  }
  EXPECT_GT(accepted, 0);
  EXPECT_LT(accepted, rounds);
}

TEST(Fuzz, SafetensorsHeaders) {
  const TempFolder folder;
  const Json header = Json::parse(R"({"__metadata__": {"format": "pt"},
      "a": {"dtype": "F32", "shape": [1, 2], "data_offsets": [0, 8]},
      "b": {"dtype": "BF16", "shape": [2], "data_offsets": [8, 12]}})");
  fuzz(header, 600, [&](const Json& mutated) {
    put_file(folder / "model.safetensors", safetensors_bytes(mutated.dump(), std::string(12, 'x')));
    const TensorFiles files(folder.path(), "model");
    for (const auto& [name, entry] : files.entries()) {
      std::vector<float> values(std::clamp<int64_t>(element_count(entry.shape), 0, 64));
      files.read(name, 0, values);
    }
  });
}

TEST(Fuzz, Configs) {
  Options options = tiny_options();
  options.max_completion_length = 2;
  for (const char* architecture : kArchitectures) {
    SCOPED_TRACE(architecture);
    const TempFolder folder(tiny_model(architecture));
    fuzz(Json::parse(tiny_config(architecture)), 80, [&](const Json& config) {
      put_file(folder / "config.json", config.dump());
      Policy(folder.path(), options).generate({{{1, 3}}}, options);
    });
  }
}

TEST(Fuzz, Options) {
  Options small = tiny_options();
  small.max_completion_length = 2;
  Json values = options_to_json(small);
  for (const char* kept : {"output_dir", "threads", "max_memory"}) values.erase(kept);
  fuzz(values, 500, [&](const Json& mutated) {
    Job job(options_from_json(mutated), tiny_model("olmoe"));
    job.options.threads = 1;
    // Work that is merely large is planned, and not done.
    if (describe_plan(job.model, job.options, 9)["tensor_bytes"] > 1 << 20) return;
    job.options.stop_after_steps = 1;
    job.train();
  });
}

TEST(Fuzz, RunRecords) {
  Job job;
  job.options.max_steps = 1;
  job.options.max_completion_length = 2;
  job.options.lr_scheduler_type = "linear";
  job.train();
  fuzz(read_json(job.folder / "run.json"), 200, [&](const Json& record) {
    put_file(job.folder / "run.json", record.dump());
    verify_run({job.folder.path(), {{"threads", 1}}});
  });
}

}  // namespace
}  // namespace zerodrift::test
