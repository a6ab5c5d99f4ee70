#include "sources/rollouts/rollout_log.h"

#include <algorithm>

#include "io/ordered_line.h"

namespace zerodrift {
namespace {

constexpr const char* kPlace = "dynamic_sampling/place";
constexpr const char* kGivenAdvantages = "advantage_func/values";

}  // namespace

void append_rollouts(const Path& run_folder, const GradedBatch& graded, int64_t step,
                     Range groups) {
  File file(run_folder / kRolloutsLog, File::Mode::kAppend);
  const Batch& batch = *graded.batch;
  const Scores& given = batch.rewards.value();
  size_t i = 0;
  for (int64_t g = 0; g < std::ssize(batch.rollout.groups); ++g) {
    const TrajectoryGroup& group = batch.rollout.groups[g];
    const int64_t slices_later = std::max<int64_t>((g - groups.begin) / groups.size(), 0);
    std::string lines;
    for (size_t c = 0; c < group.trajectories.size(); ++c, ++i) {
      Json rest =
          given.notes.empty() ? Json::object() : parse_json(given.notes[i], "a reward's note");
      rest["prompt_ids"] = whole_prompt(group, group.trajectories[c]);
      rest.update(write_trajectory(group.trajectories[c], Spelling::kLog));
      if (batch.refill) rest[kPlace] = batch.refill->places[g];
      if (!batch.advantages.empty()) rest[kGivenAdvantages] = batch.advantages[i];
      Json rewards;
      for (const Reward& reward : given.rewards) {
        rewards[reward.name] = json_or_null(reward.values[i]);
        // An object does not keep the functions' order, on which their weights and sum depend.
        if (graded.decoupled) rest["reward_list"].push_back(json_or_null(reward.values[i]));
      }
      lines += ordered_line({{"step", step + slices_later},
                             {"batch", batch.index},
                             {"group", g},
                             {"policy_version", batch.rollout.policy_version},
                             {"weights_digest", batch.rollout.weights_digest},
                             {"row", group.row},
                             {"reward", json_or_null(graded.rewards[i])},
                             {"rewards", rewards},
                             {"advantage", graded.advantages[g][c]},
                             {"finish_reason", rest["finish_reason"]}},
                            rest);
      lines += '\n';
    }
    file.write(lines);
  }
}

void append_loss(const Path& run_folder, const UserLoss& loss, int64_t step) {
  Json gradients = Json::array();
  for (const auto& group : loss.gradients) {
    for (const std::vector<float>& completion : group) gradients.push_back(completion);
  }
  File(run_folder / kLossesLog, File::Mode::kAppend)
      .write(ordered_line({{"step", step}, {"loss", loss.value}}, {{"gradients", gradients}}) +
             "\n");
}

RolloutLogReader::RolloutLogReader(const Path& run_folder)
    : rollouts_(run_folder / kRolloutsLog, "batch"), losses_(run_folder / kLossesLog, "step") {}

std::optional<LossOutput> RolloutLogReader::loss(int64_t step) const {
  std::optional<LossOutput> logged;
  losses_.read(step + 1, [&](const Json& line) {
    logged = {line.at("loss"), line.at("gradients").get<PerToken>()};
    return false;
  });
  return logged;
}

LoggedBatch RolloutLogReader::batch(int64_t index) const {
  LoggedBatch logged;
  rollouts_.read(index, [&](const Json& line) {
    const int64_t group = line.at("group");
    if (group + 1 < std::ssize(logged.groups)) return false;
    if (logged.groups.empty() || group >= std::ssize(logged.groups)) {
      logged.groups.push_back({line.at("row")});
      if (line.contains(kPlace)) logged.places.push_back(line[kPlace]);
    }
    if (line.contains(kGivenAdvantages)) logged.advantages.push_back(line[kGivenAdvantages]);
    logged.groups.back().trajectories.push_back(read_trajectory(line, Spelling::kLog));
    line.at("prompt_ids").get_to(logged.groups.back().trajectories.back().own_prompt);
    logged.rewards.push_back(number_or_none(line.at("reward")));
    const Json listed = line.value("reward_list", Json::array());
    std::vector<Reward>& functions = logged.by_function.rewards;
    functions.resize(listed.size(), {"recorded", {}});
    for (size_t f = 0; f < listed.size(); ++f)
      functions[f].values.push_back(number_or_none(listed[f]));
    return true;
  });
  std::ranges::for_each(logged.groups, share_common_prompt);
  return logged;
}

}  // namespace zerodrift
