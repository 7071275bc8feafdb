// A job as a list of keys, each with its value as `--set` takes it.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "proto/job.pb.h"

namespace lockstep {

struct Change {
  std::string key, before, now;

  // Whether the key starts with one of `prefixes`.
  bool IsAmong(std::span<const std::string_view> prefixes) const;
  // Returns, for example, "steps changed from 100 to 200".
  std::string Describe() const;
};

std::vector<Change> ChangedKeys(v1::JobSpec before, v1::JobSpec now);
// Each key starts with "the model's ".
std::vector<Change> ChangedKeys(v1::ModelConfig before, v1::ModelConfig now);

// Returns an empty string if `key`, such as "optimizer.lr", is none of a job's.
std::string ValueOfKey(const v1::JobSpec& spec, std::string_view key);

}  // namespace lockstep
