#pragma once

#include <memory>
#include <string>

#include "ranks/director.h"

namespace zerodrift {

// This process's part in a job of many ranks. Every rank builds one, together.
struct Job {
  Job(std::shared_ptr<Communicator> world, const RankLayout& ranks, PolicyStore& policy,
      const Options& given, const WorkLimits& limits, Rank::SamplerPlan plan_sampler);

  std::shared_ptr<Communicator> communicator;
  RankLayout layout;
  Options options;
  Rank rank;
  ChainOfCommand command;
  Director director;
};

// Throws InputError on every rank, naming what differs, unless all have the same options and data.
void check_ranks_agree(const Team& all, const Options& options, const std::string& data_digest);

// The same for the model's config. Its weights are compared once they are loaded.
void check_models_agree(const Team& all, const Model& model);

// Learners must cut their work alike, so all take the limits that need least memory.
WorkLimits common_limits(const Team& all, const RankLayout& layout, const WorkLimits& own,
                         int64_t own_bytes);

}  // namespace zerodrift
