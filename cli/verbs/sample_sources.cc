#include "cli/verbs/sample_sources.h"

#include <algorithm>
#include <cstdlib>
#include <map>

#include "absl/cleanup/cleanup.h"
#include "base/error.h"
#include "base/exit_code.h"
#include "base/json.h"
#include "base/log.h"
#include "base/status_macros.h"
#include "cli/launcher/python.h"
#include "data/corpus.h"
#include "storage/file.h"
#include "storage/fingerprint.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// The part of a sample that lies in the file where it starts, and where its source is to go.
struct Stretch {
  int64_t first = 0;
  int64_t count = 0;
  Json* source = nullptr;
};

// In text that is read as bytes, a row is a line. This reads the file once, up to the last sample.
absl::Status FindInText(const v1::Fingerprint& file, std::vector<Stretch> stretches) {
  constexpr int32_t kByteValues = 256;
  constexpr int64_t kTokensAtOnce = 1 << 20;
  DataFiles files;
  *files.Add() = file;
  ASSIGN_OR_RETURN(Corpus corpus, Corpus::Open(files, kByteValues));
  std::ranges::sort(stretches, {}, &Stretch::first);
  std::vector<int32_t> tokens;
  int64_t counted = 0, row = 1;
  for (const Stretch& stretch : stretches) {
    for (; counted < stretch.first; counted += std::ssize(tokens)) {
      tokens.resize(std::min(kTokensAtOnce, stretch.first - counted));
      RETURN_IF_ERROR(corpus.Read(counted, tokens));
      row += std::ranges::count(tokens, '\n');
    }
    tokens.resize(stretch.count);
    RETURN_IF_ERROR(corpus.Read(stretch.first, tokens));
    *stretch.source = {{"row", row},
                       {"last_row", row + std::count(tokens.begin(), tokens.end() - 1, '\n')},
                       {"text", std::string(tokens.begin(), tokens.end())}};
  }
  return absl::OkStatus();
}

// Only Python has the tokenizer. `requests` and `sources` go in pairs.
absl::Status FindInTokens(const std::string& model, const Json& requests,
                          const std::vector<Json*>& sources) {
  constexpr int64_t kMostAnswerBytes = 1 << 30;
  std::error_code ignored;
  std::string scratch = fs::temp_directory_path(ignored) / "lockstep-explain-XXXXXX";
  if (mkdtemp(scratch.data()) == nullptr)
    return absl::ErrnoToStatus(errno, "cannot create " + scratch);
  const absl::Cleanup remove = [&] { fs::remove_all(scratch, ignored); };
  const std::string request = scratch + "/request.json", answer = scratch + "/answer.json";
  RETURN_IF_ERROR(
      WriteFileAtomically(request, ToJsonLine({{"model", model}, {"samples", requests}})));
  ASSIGN_OR_RETURN(const int code, RunPythonModule("lockstep.locate", {request, answer}));
  if (code != kExitDone) return BadInput("their tokens could not be decoded");
  ASSIGN_OR_RETURN(const std::string text, ReadFile(answer, kMostAnswerBytes));
  ASSIGN_OR_RETURN(const nlohmann::json found, ParseJsonObject(text, answer));
  for (size_t i = 0; i < sources.size(); ++i) *sources[i] = found.at("samples").at(i);
  return absl::OkStatus();
}

}  // namespace

std::vector<Json> FindSources(const v1::Explanation& explanation) {
  std::vector<Json> sources(explanation.samples_size(), Json::object());
  for (int i = 0; i < explanation.samples_size(); ++i) {
    for (int row = 0; row < explanation.samples(i).rows_size(); ++row)
      sources[i]["rows"].push_back(Json::object());
  }
  Json requests = Json::array();
  std::vector<Json*> tokenized;
  absl::Status found;
  for (const v1::Fingerprint& file : explanation.files()) {
    std::vector<Stretch> stretches;
    for (int i = 0; i < explanation.samples_size(); ++i) {
      const v1::Sample& sample = explanation.samples(i);
      for (int row = 0; row < sample.rows_size(); ++row) {
        const v1::Sample::Row& place = sample.rows(row);
        if (place.file() == file.path())
          stretches.push_back({place.first_token(), place.tokens(), &sources[i]["rows"][row]});
      }
      const int64_t first = sample.first_token();
      if (sample.file() != file.path() || !sample.rows().empty()) continue;
      stretches.push_back({first,
                           std::min<int64_t>(explanation.sequence_length(), file.tokens() - first),
                           &sources[i]});
    }
    if (file.token_bytes() == 0) {
      found.Update(FindInText(file, std::move(stretches)));
      continue;
    }
    const absl::Status same = OpenUnchanged(file).status();
    found.Update(same);
    if (!same.ok()) continue;
    for (const Stretch& stretch : stretches) {
      requests.push_back({{"dataset", file.path()},
                          {"token_bytes", file.token_bytes()},
                          {"header_bytes", file.header_bytes()},
                          {"first_token", stretch.first},
                          {"tokens", stretch.count}});
      tokenized.push_back(stretch.source);
    }
  }
  if (!tokenized.empty())
    found.Update(FindInTokens(explanation.model_folder(), requests, tokenized));
  if (!found.ok())
    Log(absl::StrCat("the rows and text of some samples cannot be shown here: ", found.message()));
  for (Json& source : sources) {
    if (source.contains("rows"))
      source.update(Json(source["rows"][0]));  // Its first row stands for a sample.
  }
  return sources;
}

}  // namespace lockstep
