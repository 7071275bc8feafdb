#include "job/same_inputs.h"

#include <algorithm>

#include "base/error.h"
#include "base/status_macros.h"
#include "data/preparation.h"
#include "job/file_digest.h"
#include "storage/fingerprint.h"

namespace lockstep {
namespace {

using Files = google::protobuf::RepeatedPtrField<v1::Fingerprint>;

bool HasSameContents(const v1::Fingerprint& a, const v1::Fingerprint& b) {
  return a.bytes() == b.bytes() && a.crc32c() == b.crc32c() && a.tokens() == b.tokens() &&
         a.mask().crc32c() == b.mask().crc32c() && a.index().crc32c() == b.index().crc32c();
}

// Of a dataset that `lockstep train` has made, this names what it was made from.
absl::Status RefuseOtherFile(const v1::Fingerprint& before, const v1::Fingerprint& now,
                             const std::string& tokenizer) {
  if (before.crc32c() == now.crc32c() && before.token_bytes() != now.token_bytes())
    return BadInput(now.path(), ": was read as tokens of ", before.token_bytes(),
                    " bytes. Change data.token_type back, or use a new --run-dir.");
  if (!IsCachedDataset(now)) return FileChanged(now.path());
  const auto &old_inputs = before.preparation().inputs(), &inputs = now.preparation().inputs();
  const std::string earlier_dataset =
      absl::StrCat(" If nothing has changed, the tokens depend on the date or the release: copy ",
                   std::filesystem::path(before.path()).replace_extension(".*").string(),
                   " to the new run folder's data/.");
  if (old_inputs.empty()) return BadInput(FileChanged(ShownName(now)).message(), earlier_dataset);
  const auto sha256 = &v1::Preparation::Input::sha256;
  const auto [old_input, input] = std::ranges::mismatch(old_inputs, inputs, {}, sha256, sha256);
  if (input != inputs.end()) return FileChanged(input->path());
  if (old_input != old_inputs.end())
    return BadInput(old_input->path(),
                    ": is no longer listed. Restore it, or use a new --run-dir.");
  return BadInput(ShownName(now),
                  ": gives other tokens than the run began with. Restore the tokenizer's settings "
                  "and templates in ",
                  tokenizer, " from the run folder's tokenizer/, or use a new --run-dir.",
                  earlier_dataset);
}

absl::Status RequireSameFiles(std::string_view key, const Files& before, const Files& now,
                              const std::string& tokenizer = "") {
  if (before.size() != now.size()) {
    return BadInput(key, " has ", now.size(), " files, and the run began with ", before.size(),
                    before.empty() ? "" : ", such as " + ShownName(before[0]),
                    ". Restore them, or use a new --run-dir.");
  }
  for (int i = 0; i < now.size(); ++i) {
    if (!HasSameContents(before[i], now[i]))
      return BadInput(key, ": ", RefuseOtherFile(before[i], now[i], tokenizer).message());
  }
  return absl::OkStatus();
}

absl::Status RequireSameDigest(const v1::FileDigest& before, const Files& now) {
  if (before.files() == now.size() && before.crc32c() == DigestOf(now).crc32c())
    return absl::OkStatus();
  return BadInput("data.train has ", now.size(), " files, which are not the ", before.files(),
                  " that the run began with. Restore them, or use a new --run-dir.");
}

}  // namespace

absl::Status RequireSameInputs(const v1::ResolvedJob& before, const v1::ResolvedJob& now) {
  const std::string &old_digest = before.tokenizer().digest(), &digest = now.tokenizer().digest();
  if (!old_digest.empty() && !digest.empty() && old_digest != digest) {
    return BadInput(now.tokenizer().folder(),
                    ": is not the tokenizer that the run began with. Restore it "
                    "from the run folder's tokenizer/, or use a new --run-dir.");
  }
  RETURN_IF_ERROR(before.has_train_digest()
                      ? RequireSameDigest(before.train_digest(), now.train_files())
                      : RequireSameFiles("data.train", before.train_files(), now.train_files(),
                                         now.tokenizer().folder()));
  RETURN_IF_ERROR(RequireSameFiles("lora.from", before.adapter_files(), now.adapter_files()));
  return RequireSameWeights(before, now);
}

absl::Status RequireSameWeights(const v1::ResolvedJob& before, const v1::ResolvedJob& now) {
  return RequireSameFiles("model.from", before.weight_files(), now.weight_files());
}

}  // namespace lockstep
