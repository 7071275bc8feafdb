#include "job/job_changes.h"

#include <algorithm>

#include "absl/numeric/int128.h"
#include "base/error.h"
#include "base/status_macros.h"
#include "job/blend_weights.h"
#include "job/epochs.h"
#include "job/file_digest.h"
#include "job/job_keys.h"
#include "job/one_stream.h"
#include "job/same_inputs.h"

namespace lockstep {
namespace {

// A run cannot follow a change to these keys. They decide what the recorded steps computed, so
// catch-up could not repeat them.
constexpr std::string_view kFixedKeys[] = {
    "data.sequence_length", "data.shuffle",         "batch.global", "seed", "precision",
    "gradient_dtype",       "data.validation_share"};

constexpr std::string_view kKeysBehindSamples[] = {"data.sequence_length", "data.shuffle",
                                                   "batch.global", "seed"};

// With other values of these, ranks on GPUs make their choices anew.
constexpr std::string_view kKeysBehindGpuChoices[] = {"attention", "batch.", "deterministic",
                                                      "gelu", "parallel."};

absl::Status RefuseChange(std::string_view change, bool fork_takes_it) {
  return BadInput(
      change, ", which a run that has begun cannot follow. Change it back, or use a new --run-dir.",
      fork_takes_it ? " `lockstep fork` makes one that takes this change." : "");
}

// The model's own list of targets is long, so this names the key that the user has changed.
absl::Status RequireSameAdapter(const v1::ResolvedJob& before, const v1::ResolvedJob& now) {
  if (before.spec().has_lora() != now.spec().has_lora())
    return RefuseChange(now.spec().has_lora() ? "lora was added" : "lora was removed",
                        /*fork_takes_it=*/false);
  for (const Change& change : ChangedKeys(before.spec(), now.spec())) {
    if (change.key.starts_with("lora.") && change.key != "lora.from")
      return RefuseChange(change.Describe(), /*fork_takes_it=*/false);
  }
  return absl::OkStatus();
}

int64_t TrainFilesIn(const v1::ResolvedJob& job) {
  return job.has_train_digest() ? job.train_digest().files() : job.train_files_size();
}

bool HasSameSources(const v1::ResolvedJob& before, const v1::ResolvedJob& now) {
  const auto shape = [](const v1::DataSource& one) {
    return std::tuple(one.files(), one.packing(), one.continues_text());
  };
  return std::ranges::equal(before.train_sources(), now.train_sources(), {}, shape, shape);
}

// A fork may make these changes, but they are easily made by mistake.
void AddWarningsOfFork(const v1::ResolvedJob& before, const v1::ResolvedJob& now,
                       std::vector<std::string>& lines) {
  const std::string& digest = before.tokenizer().digest();
  if (!digest.empty() && digest != now.tokenizer().digest())
    lines.emplace_back("warning: the tokenizer is not the one that the parent was trained with");
  const auto split = [](const v1::JobSpec& spec) {
    return std::tuple(spec.seed(), spec.data().validation_share(), spec.data().sequence_length(),
                      spec.data().packing());
  };
  if (now.spec().data().validation_share() > 0 && before.train_tokens() == now.train_tokens() &&
      split(before.spec()) != split(now.spec()))
    lines.emplace_back("warning: the parent may have trained on data that is now held out");
}

// A fork on the same data keeps its place, in tokens. That is rounded up, so that none comes twice.
void KeepPlaceInData(const v1::ResolvedJob& before, v1::ResolvedJob& now) {
  const auto tokens = [](const v1::JobSpec& spec) {
    return absl::int128(spec.batch().global()) * spec.data().sequence_length();
  };
  const auto converted = [&](int64_t batches) {
    return static_cast<int64_t>((batches * tokens(before.spec()) + tokens(now.spec()) - 1) /
                                tokens(now.spec()));
  };
  now.mutable_fork()->set_batch(converted(now.fork().batch()));
  *now.mutable_blend() = before.blend();
  for (v1::BlendWeights& weights : *now.mutable_blend())
    weights.set_first_batch(converted(weights.first_batch() - 1) + 1);
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ChangesOnResume(const v1::ResolvedJob& before,
                                                         const v1::ResolvedJob& now,
                                                         int64_t last_step) {
  RETURN_IF_ERROR(RequireSameAdapter(before, now));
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
    if (lines.size() < of_the_model || change.IsAmong(kFixedKeys))
      return RefuseChange(line, /*fork_takes_it=*/lines.size() >= of_the_model);
    lines.push_back(line);
  }
  if (TrainFilesIn(before) == now.train_files_size() && !HasSameSources(before, now))
    return RefuseChange("data.packing or the sources in data.train changed",
                        /*fork_takes_it=*/true);
  RETURN_IF_ERROR(RequireSameInputs(before, now));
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
  RETURN_IF_ERROR(RequireSameAdapter(before, now));
  std::vector<Change> shape = ChangedKeys(before.model(), now.model());
  std::erase_if(shape, [](const Change& one) { return one.key.ends_with("initializer_range"); });
  if (!shape.empty()) {
    return BadInput(shape.front().Describe(),
                    ", but a fork keeps its parent's model. Change model.from back to ",
                    before.spec().model().from(), ", or use a new --run-dir.");
  }
  // A checkpoint of an adapter leaves out the weights under it.
  if (now.spec().has_lora()) {
    RETURN_IF_ERROR(RequireSameWeights(before, now));
    if (now.weight_files().empty() && now.spec().seed() != before.spec().seed())
      return BadInput("seed decides the random weights that lora adapts. Change it back to ",
                      before.spec().seed(), ", or use a new --run-dir.");
  }
  v1::Fork& fork = *now.mutable_fork();
  const bool same_data =
      DigestOf(before.train_files()).crc32c() == DigestOf(now.train_files()).crc32c() &&
      HasSameSources(before, now) &&
      before.spec().data().validation_share() == now.spec().data().validation_share();
  if (same_data) {
    KeepPlaceInData(before, now);
  } else {
    fork.set_foreign_step(fork.step());
    fork.set_batch(0);
  }
  ReweighFrom(fork.batch() + 1, now);
  if (std::ranges::count(now.amendments(), "steps", &v1::Amendment::key) == 0) SettleEpochs(now);
  if (now.spec().steps() < fork.step()) {
    return BadInput("steps is ", now.spec().steps(), ", but the fork begins after step ",
                    fork.step(), ", and its parent's steps count. Use more than that.");
  }
  std::vector<std::string> lines;
  for (const Change& change : ChangedKeys(before.spec(), now.spec())) {
    lines.push_back(change.Describe());
    if (change.IsAmong(kKeysBehindSamples)) fork.set_foreign_step(fork.step());
  }
  if (!same_data)
    lines.emplace_back("data.train has other contents, which are read from their start");
  AddWarningsOfFork(before, now, lines);
  return lines;
}

void KeepOneStream(const v1::ResolvedJob& before, v1::ResolvedJob& now) {
  if (!StaysOneStream(before, now)) return;
  now.clear_train_sources();
  now.clear_validation_sources();
  for (auto* files : {now.mutable_train_files(), now.mutable_validation_files()}) {
    for (v1::Fingerprint& file : *files) file.clear_index();
  }
  const int64_t samples = (now.train_tokens() - 1) / now.spec().data().sequence_length();
  now.set_batches_per_epoch(static_cast<double>(samples) / now.spec().batch().global());
}

void CarryInputs(const v1::ResolvedJob& before, int64_t last_batch, v1::ResolvedJob& now) {
  *now.mutable_blend() = before.blend();
  if (!std::ranges::equal(before.spec().data().weights(), now.spec().data().weights()))
    ReweighFrom(last_batch + 1, now);
  if (!before.tokenizer().folder().empty()) {
    const std::string folder = now.tokenizer().folder();
    *now.mutable_tokenizer() = before.tokenizer();
    if (!folder.empty()) now.mutable_tokenizer()->set_folder(folder);
  }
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
