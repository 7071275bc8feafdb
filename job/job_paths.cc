#include "job/job_paths.h"

#include <glob.h>

#include <algorithm>
#include <cstdlib>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "base/error.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "data/token_files.h"
#include "storage/address.h"
#include "tokenizer/tokenizer_files.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// A shell leaves the tilde of `--set key=~/path` alone, and so does YAML.
std::string ExpandHome(const std::string& path) {
  const char* home = std::getenv("HOME");
  return home != nullptr && path.starts_with("~/") ? home + path.substr(1) : path;
}

// A file of exactly that name, or else the matches of a glob, in byte order.
std::vector<std::string> Expand(const fs::path& folder, const std::string& pattern) {
  if (std::error_code ignored; fs::exists(folder / pattern, ignored)) return {pattern};
  const fs::path literal_folder = absl::StrReplaceAll(
      folder.string(), {{"\\", "\\\\"}, {"*", "\\*"}, {"?", "\\?"}, {"[", "\\["}});
  glob_t found = {};
  glob((literal_folder / pattern).c_str(), GLOB_NOSORT, nullptr, &found);
  std::vector<std::string> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  std::ranges::sort(paths);
  return paths;
}

absl::Status RefuseUrl(const JobFile& file, std::string_view key, const std::string& written) {
  if (!IsMeantAsUrl(written, file.folder)) return absl::OkStatus();
  return file.places.Refuse(key, "is ", written,
                            ", but only checkpoint.dir may be an address, and only one that starts "
                            "with s3://. Name a path, on a mount if need be.");
}

}  // namespace

absl::StatusOr<std::string> Absolute(const JobFile& file, std::string_view key,
                                     const fs::path& written) {
  RETURN_IF_ERROR(RefuseUrl(file, key, written));
  std::error_code error;
  const fs::path whole = file.folder / ExpandHome(written);
  // The last part keeps its name: in a model cache, each file is a link to a nameless blob.
  std::string path = fs::weakly_canonical(whole.parent_path(), error) / whole.filename();
  if (error)
    return file.places.Refuse(key, "is ", whole.string(), ": ", error.message(),
                              ". Check the path.");
  if (!IsUtf8(path))
    return file.places.Refuse(key, "leads to a path that is not UTF-8. Rename it.");
  return path;
}

absl::StatusOr<std::vector<std::string>> ListDataFiles(
    const JobFile& file, std::string_view key,
    const google::protobuf::RepeatedPtrField<std::string>& patterns) {
  std::vector<std::string> paths;
  for (const std::string& pattern : patterns) {
    RETURN_IF_ERROR(RefuseUrl(file, key, pattern));
    const fs::path named = file.folder / ExpandHome(pattern);
    std::vector<std::string> matches = Expand(file.folder, ExpandHome(pattern));
    if (matches.empty()) matches = Expand(file.folder, ExpandHome(pattern) + ".bin");
    if (matches.empty())
      return file.places.Refuse(
          key, "names ", named.string(),
          ", and there is no such file. A relative path starts at the job file's folder.");
    std::set<std::string> seen;  // A glob may match each of a dataset's files.
    for (const std::string& match : matches) {
      ASSIGN_OR_RETURN(std::string path,
                       Absolute(file, key, TokenFileOf(file.folder / match).value_or(match)));
      if (seen.insert(path).second) paths.push_back(std::move(path));
    }
  }
  return paths;
}

bool NamesBytes(const v1::DataSpec& data) {
  return absl::EqualsIgnoreCase(data.tokenizer(), kBytesAsTokens);
}

absl::StatusOr<fs::path> TokenizerFolder(const JobFile& file) {
  const std::string& written = file.spec.data().tokenizer();
  if (NamesBytes(file.spec.data())) return fs::path();
  if (written.empty() || absl::EqualsIgnoreCase(written, "auto")) {
    ASSIGN_OR_RETURN(const fs::path model, Absolute(file, "model.from", file.spec.model().from()));
    return FindTokenizer(model) ? model : fs::path();
  }
  ASSIGN_OR_RETURN(fs::path folder, Absolute(file, "data.tokenizer", written));
  if (FindTokenizer(folder)) return folder;
  return file.places.Refuse("data.tokenizer", "is ", folder.string(),
                            ", which is not a folder with a tokenizer. Name the folder of a "
                            "tokenizer.json, or use auto or bytes.");
}

absl::StatusOr<std::string> ResolveCheckpointDir(const JobFile& file) {
  const std::string& written = file.spec.checkpoint().dir();
  if (written.empty()) return written;
  if (!absl::StartsWithIgnoreCase(written, kS3Prefix))
    return Absolute(file, "checkpoint.dir", written);
  if (const std::optional<std::string> address = NormalS3Address(written)) return *address;
  return file.places.Refuse("checkpoint.dir", "is ", written, ". ", kHowToWriteS3);
}

absl::Status CheckLocalFolder(std::string_view flag, const fs::path& folder) {
  if (IsMeantAsUrl(folder.native()))
    return BadInput(flag, " is ", folder.string(), ". Name a folder on this host.");
  std::error_code ignored;
  const fs::path whole = fs::absolute(folder, ignored);
  if (IsUtf8(whole.native())) return absl::OkStatus();
  return BadInput(flag, " leads to ", whole.string(), ", which is not UTF-8. Name another folder.");
}

}  // namespace lockstep
