#include "job/job_changes.h"

#include <algorithm>

#include "absl/numeric/int128.h"
#include "base/error.h"
#include "base/status_macros.h"
#include "job/file_digest.h"
#include "job/job_keys.h"
#include "storage/fingerprint.h"

namespace lockstep {
namespace {

// A run cannot follow a change to these keys. They decide what the recorded steps computed, so
// catch-up could not repeat them.
constexpr std::string_view kFixedKeys[] = {
    "data.sequence_length", "data.shuffle", "batch.global", "seed", "precision", "gradient_dtype"};

constexpr std::string_view kKeysBehindSamples[] = {"data.sequence_length", "data.shuffle",
                                                   "batch.global", "seed"};

// With other values of these, ranks on GPUs make their choices anew.
constexpr std::string_view kKeysBehindGpuChoices[] = {"attention", "batch.", "deterministic",
                                                      "gelu", "parallel."};

absl::Status RequireSameFiles(std::string_view key,
                              const google::protobuf::RepeatedPtrField<v1::Fingerprint>& before,
                              const google::protobuf::RepeatedPtrField<v1::Fingerprint>& now) {
  if (before.size() != now.size()) {
    return BadInput(key, " has ", now.size(), " files, and the run began with ", before.size(),
                    before.empty() ? "" : ", such as " + before[0].path(),
                    ". Restore them, or use a new --run-dir.");
  }
  for (int i = 0; i < now.size(); ++i) {
    if (before[i].bytes() != now[i].bytes() || before[i].crc32c() != now[i].crc32c() ||
        before[i].mask().crc32c() != now[i].mask().crc32c())
      return BadInput(key, ": ", FileChanged(now[i].path()).message());
  }
  return absl::OkStatus();
}

absl::Status RequireSameDigest(const v1::FileDigest& before,
                               const google::protobuf::RepeatedPtrField<v1::Fingerprint>& now) {
  if (before.files() == now.size() && before.crc32c() == DigestOf(now).crc32c())
    return absl::OkStatus();
  return BadInput("data.train has ", now.size(), " files, which are not the ", before.files(),
                  " that the run began with. Restore them, or use a new --run-dir.");
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ChangesOnResume(const v1::ResolvedJob& before,
                                                         const v1::ResolvedJob& now,
                                                         int64_t last_step) {
  std::vector<Change> changes = ChangedKeys(before.model(), now.model());
  const size_t of_the_model = changes.size();
  std::ranges::move(ChangedKeys(before.spec(), now.spec()), std::back_inserter(changes));

  // A manifest of many files does not have their paths.
  std::erase_if(changes, [&](const Change& change) {
    return (change.key == "data.train" && before.has_train_digest()) ||
           (change.key == "data.validation" && before.has_validation_digest());
  });

  std::vector<std::string> lines;
  for (const Change& change : changes) {
    const std::string line = change.Describe();
    if (lines.size() < of_the_model || change.IsAmong(kFixedKeys)) {
      return BadInput(
          line,
          ", which a run that has begun cannot follow. Change it back, or use a new --run-dir.",
          lines.size() < of_the_model ? "" : " `lockstep fork` makes one that takes this change.");
    }
    lines.push_back(line);
  }
  RETURN_IF_ERROR(before.has_train_digest()
                      ? RequireSameDigest(before.train_digest(), now.train_files())
                      : RequireSameFiles("data.train", before.train_files(), now.train_files()));
  RETURN_IF_ERROR(RequireSameFiles("model.from", before.weight_files(), now.weight_files()));
  const v1::FileDigest validation = before.has_validation_digest()
                                        ? before.validation_digest()
                                        : DigestOf(before.validation_files());
  if (validation.crc32c() != DigestOf(now.validation_files()).crc32c() &&
      std::ranges::find(changes, "data.validation", &Change::key) == changes.end())
    lines.emplace_back("the contents of data.validation changed");
  if (now.spec().steps() < last_step) {
    return BadInput("steps is ", now.spec().steps(), ", but the run has already done ", last_step,
                    ". Use ", last_step, " or more, or a new --run-dir.");
  }
  return lines;
}

absl::StatusOr<std::vector<std::string>> ChangesOnFork(const v1::ResolvedJob& before,
                                                       v1::ResolvedJob& now) {
  std::vector<Change> shape = ChangedKeys(before.model(), now.model());
  std::erase_if(shape, [](const Change& one) { return one.key.ends_with("initializer_range"); });
  if (!shape.empty()) {
    return BadInput(shape.front().Describe(),
                    ", but a fork keeps its parent's model. Change model.from back to ",
                    before.spec().model().from(), ", or use a new --run-dir.");
  }
  // A checkpoint has only the adapter, so the weights under it must be the parent's.
  if (now.model().has_adapter()) {
    RETURN_IF_ERROR(RequireSameFiles("model.from", before.weight_files(), now.weight_files()));
    if (now.weight_files().empty() && now.spec().seed() != before.spec().seed())
      return BadInput("seed decides the random weights that lora adapts. Change it back to ",
                      before.spec().seed(), ", or use a new --run-dir.");
  }
  v1::Fork& fork = *now.mutable_fork();
  if (now.spec().steps() < fork.step()) {
    return BadInput("steps is ", now.spec().steps(), ", but the fork begins after step ",
                    fork.step(), ", and its parent's steps count. Use more than that.");
  }
  std::vector<std::string> lines;
  for (const Change& change : ChangedKeys(before.spec(), now.spec())) {
    lines.push_back(change.Describe());
    if (change.IsAmong(kKeysBehindSamples)) fork.set_foreign_step(fork.step());
  }
  if (DigestOf(before.train_files()).crc32c() != DigestOf(now.train_files()).crc32c()) {
    lines.emplace_back("data.train has other contents, which are read from their start");
    fork.set_foreign_step(fork.step());
    fork.set_batch(0);
    return lines;
  }
  // The place in the same data is kept in tokens, and rounded up so that none comes twice.
  const auto tokens = [](const v1::JobSpec& spec) {
    return absl::int128(spec.batch().global()) * spec.data().sequence_length();
  };
  fork.set_batch(static_cast<int64_t>(
      (fork.batch() * tokens(before.spec()) + tokens(now.spec()) - 1) / tokens(now.spec())));
  return lines;
}

void CarryGpuArithmetic(const v1::ResolvedJob& before, v1::ResolvedJob& now,
                        v1::GpuChoices& choices) {
  const bool changed = std::ranges::any_of(
      ChangedKeys(before.spec(), now.spec()),
      [](const Change& change) { return change.IsAmong(kKeysBehindGpuChoices); });
  // Only jobs that were stored before fused attention lack the key `deterministic`.
  const bool predates_fusion =
      !before.spec().has_deterministic() && before.spec().device() != v1::DEVICE_CPU;
  now.set_first_gpu_arithmetic(!changed && (predates_fusion || before.first_gpu_arithmetic()));
  if (changed) choices.Clear();
}

}  // namespace lockstep
