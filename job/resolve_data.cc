#include "job/resolve_data.h"

#include <algorithm>
#include <set>

#include "base/status_macros.h"
#include "data/corpus.h"
#include "job/blend_weights.h"
#include "job/job_paths.h"
#include "job/job_version.h"
#include "tokenizer/tokenizer_files.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

using Sources = google::protobuf::RepeatedPtrField<v1::DataSource>;

// Weights with so large a vocabulary were not trained on bytes.
constexpr int32_t kVocabularyOfATokenizer = 4096;

// A run goes on with the files that a release with fewer checks has accepted. They may have moved.
std::set<uintmax_t> SizesAccepted(const v1::ResolvedJob& earlier) {
  std::set<uintmax_t> sizes;
  if (!BeganAsStream(earlier)) return sizes;
  for (const DataFiles* files : {&earlier.train_files(), &earlier.validation_files()}) {
    for (const v1::Fingerprint& file : *files) sizes.insert(file.bytes());
  }
  return sizes;
}

class FileReader {
 public:
  FileReader(const JobFile& file, const v1::ResolvedJob& earlier, const KnownFiles& known,
             v1::ResolvedJob& job)
      : file_(file), known_(known), job_(job), sizes_accepted_(SizesAccepted(earlier)) {}

  // Each entry is a source, unless they are `joined` into one.
  absl::Status ReadList(std::string_view key, const std::vector<v1::DataEntry>& entries,
                        bool joined, DataFiles& files, Sources& sources) {
    for (const v1::DataEntry& entry : entries) {
      if (!joined || sources.empty()) sources.Add()->set_name(entry.name());
      v1::DataSource& source = *sources.rbegin();
      ASSIGN_OR_RETURN(const std::vector<std::string> paths,
                       ListDataFiles(file_, key, entry.path()));
      for (const std::string& path : paths) {
        ASSIGN_OR_RETURN(*files.Add(), Read(key, path));
        source.set_files(source.files() + 1);
      }
    }
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<v1::Fingerprint> Read(std::string_view key, const std::string& path) {
    const bool is_text = !TokenFileOf(path);
    const bool wants_bytes = job_.spec().data().tokenizer() == kBytesAsTokens;
    std::error_code ignored;
    const bool accepted =
        !sizes_accepted_.empty() && sizes_accepted_.contains(fs::file_size(path, ignored));
    if (is_text && !wants_bytes) RETURN_IF_ERROR(AllowBytes(key, path, accepted));
    v1::Fingerprint data;
    if (const v1::Fingerprint* read = known_.Find(path)) {
      data = *read;
    } else {
      Reading reading = {job_.model().vocabulary(), job_.spec().data().token_type(),
                         wants_bytes || accepted};
      if (accepted && reading.token_type == v1::TOKEN_TYPE_AUTO)
        reading.token_type = v1::TOKEN_TYPE_UINT16;
      ASSIGN_OR_RETURN(data, InspectDataFile(path, reading));
    }
    const std::string &theirs = data.preparation().tokenizer(), &ours = job_.tokenizer().digest();
    if (theirs.empty() || ours.empty() || theirs == ours) return data;
    return file_.places.Refuse(key, "has ", path,
                               ", which was prepared with another tokenizer than that in ",
                               job_.tokenizer().folder(),
                               ". Prepare it again with this one, or name the "
                               "other's folder in data.tokenizer.");
  }

  absl::Status AllowBytes(std::string_view key, const std::string& path, bool accepted) {
    if (const std::optional<fs::path> tokenizer = FindTokenizer(job_.tokenizer().folder())) {
      return file_.places.Refuse(
          key, "has the text ", path, ", but the model has a tokenizer (", tokenizer->string(),
          "). Turn it into tokens with `lockstep prepare`, as `lockstep train` does by itself.");
    }
    const std::string& model = job_.spec().model().from();
    if (!accepted && !job_.weight_files().empty() &&
        job_.model().vocabulary() >= kVocabularyOfATokenizer) {
      return file_.places.Refuse(
          key, "has the text ", path, ", but ", model, " has weights for ",
          job_.model().vocabulary(),
          " tokens and no tokenizer. Copy the tokenizer's files there, or name their folder in "
          "data.tokenizer. To read the text as bytes, set data.tokenizer to bytes.");
    }
    if (!std::exchange(noted_bytes_, true))
      job_.add_notices(absl::StrCat("text is read as bytes, since ", model, " has no tokenizer"));
    return absl::OkStatus();
  }

  const JobFile& file_;
  const KnownFiles& known_;
  v1::ResolvedJob& job_;
  const std::set<uintmax_t> sizes_accepted_;
  bool noted_bytes_ = false;
};

absl::Status ResolveTokenizer(const JobFile& file, const v1::ResolvedJob& earlier,
                              v1::ResolvedJob& job) {
  ASSIGN_OR_RETURN(const fs::path folder, TokenizerFolder(file));
  v1::DataSpec& data = *job.mutable_spec()->mutable_data();
  if (NamesBytes(data)) {
    data.set_tokenizer(kBytesAsTokens);
  } else {
    data.set_tokenizer(folder == job.spec().model().from() ? "" : folder.string());
  }
  ASSIGN_OR_RETURN(*job.mutable_tokenizer(),
                   InspectTokenizer(folder, job.spec().model().from(), earlier.tokenizer()));
  return absl::OkStatus();
}

}  // namespace

absl::Status ResolveData(const JobFile& file, const v1::ResolvedJob& earlier,
                         const KnownFiles& known, v1::ResolvedJob& job) {
  RETURN_IF_ERROR(ResolveTokenizer(file, earlier, job));
  FileReader reader(file, earlier, known, job);
  const v1::DataSpec& written = file.spec.data();
  RETURN_IF_ERROR(reader.ReadList("data.train", TrainEntries(written),
                                  /*joined=*/written.weights().empty(), *job.mutable_train_files(),
                                  *job.mutable_train_sources()));
  // So long a list is one of shards.
  const std::vector<v1::DataEntry> validation = ValidationEntries(written);
  RETURN_IF_ERROR(reader.ReadList(
      "data.validation", validation, /*joined=*/std::ssize(validation) > kMostSources,
      *job.mutable_validation_files(), *job.mutable_validation_sources()));

  v1::DataSpec& data = *job.mutable_spec()->mutable_data();
  data.clear_train();
  data.clear_train_entries();
  data.clear_validation();
  data.clear_validation_entries();
  for (const v1::Fingerprint& one : job.validation_files()) data.add_validation(one.path());
  for (const v1::Fingerprint& one : job.train_files()) {
    data.add_train(one.path());
    for (const int32_t token : one.preparation().end_tokens()) {
      if (std::ranges::count(job.end_tokens(), token) == 0) job.add_end_tokens(token);
    }
  }
  job.set_train_tokens(TokensIn(job.train_files()));
  return absl::OkStatus();
}

}  // namespace lockstep
