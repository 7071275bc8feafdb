#include "tokenizer/tokenizer_files.h"

#include <fnmatch.h>
#include <openssl/sha.h>

#include <algorithm>
#include <map>
#include <span>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/json.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "storage/fingerprint.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr char kTokenizerJson[] = "tokenizer.json";

// Each list may name the files of one folder below.
std::vector<std::string> ListMatches(const fs::path& folder, const fs::path& below,
                                     std::span<const char* const> patterns) {
  std::vector<std::string> names;
  if (folder.empty()) return names;
  for (const fs::path& inner : {fs::path(), below}) {
    std::error_code error, ignored;
    for (fs::directory_iterator entry(folder / inner, error);
         !error && entry != fs::directory_iterator(); entry.increment(error)) {
      const std::string name = inner / entry->path().filename();
      const auto matches = [&](const char* pattern) {
        return fnmatch(pattern, name.c_str(), FNM_PATHNAME | FNM_PERIOD) == 0;
      };
      if (std::ranges::any_of(patterns, matches) && entry->is_regular_file(ignored) && IsUtf8(name))
        names.push_back(name);
    }
  }
  std::ranges::sort(names);
  return names;
}

// Throws if the JSON has another shape.
std::string ListTokensAndMerges(const nlohmann::json& tokenizer) {
  const nlohmann::json& model = tokenizer.at("model");
  const nlohmann::json& vocabulary = model.at("vocab");
  std::map<int64_t, std::string> tokens;
  if (vocabulary.is_array()) {
    for (const nlohmann::json& scored : vocabulary)
      tokens.emplace(std::ssize(tokens), scored.at(0));
  } else {
    for (const auto& [token, id] : vocabulary.items()) tokens[id] = token;
  }
  for (const nlohmann::json& added : tokenizer.value("added_tokens", nlohmann::json()))
    tokens[added.at("id")] = added.at("content");

  std::string lines;
  for (const auto& [id, token] : tokens) absl::StrAppend(&lines, id, " ", token, "\n");
  if (!model.contains("merges")) return lines;
  for (const nlohmann::json& merge : model["merges"]) {
    lines += merge.is_string()
                 ? merge.get<std::string>()
                 : merge.at(0).get<std::string>() + " " + merge.at(1).get<std::string>();
    lines += '\n';
  }
  return lines;
}

std::string Sha256(std::string_view bytes) {
  std::string digest(SHA256_DIGEST_LENGTH, 0);
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return absl::BytesToHexString(digest);
}

// For a folder with no tokenizer.json. `lockstep prepare` computes the same.
absl::StatusOr<std::string> DigestOfOtherFiles(const fs::path& folder) {
  std::string bytes;
  for (const char* name : {"tokenizer.model", "spiece.model", "vocab.json", "merges.txt",
                           "vocab.txt", "added_tokens.json"}) {
    if (std::error_code ignored; folder.empty() || !fs::is_regular_file(folder / name, ignored))
      continue;
    ASSIGN_OR_RETURN(const std::string contents, ReadFile(folder / name, kMostCompanionBytes));
    bytes += contents;
  }
  return bytes.empty() ? "" : Sha256(bytes);
}

absl::Status AddFile(const fs::path& folder, const std::string& name, v1::TokenizerFiles& all) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(folder / name));
  ASSIGN_OR_RETURN(const v1::Fingerprint whole, FingerprintOf(file));
  v1::Fingerprint& added = *all.add_files();
  added.set_path(name);
  added.set_bytes(whole.bytes());
  added.set_crc32c(whole.crc32c());
  return absl::OkStatus();
}

std::string FingerprintOfJson(const v1::TokenizerFiles& all) {
  const auto found = std::ranges::find(all.files(), kTokenizerJson, &v1::Fingerprint::path);
  return found != all.files().end() ? found->SerializeAsString() : "";
}

}  // namespace

std::optional<fs::path> FindTokenizer(const fs::path& folder) {
  if (folder.empty()) return std::nullopt;
  for (const char* name : {kTokenizerJson, "tokenizer.model", "vocab.json", "vocab.txt",
                           "merges.txt", "tokenizer_config.json", "spiece.model",
                           "sentencepiece.bpe.model", "encoder.json", "vocab.bpe"}) {
    if (std::error_code ignored; fs::exists(fs::symlink_status(folder / name, ignored)))
      return folder / name;
  }
  return std::nullopt;
}

std::vector<std::string> ListTokenizerFiles(const fs::path& folder) {
  constexpr const char* kPatterns[] = {"tokenizer*.json",
                                       "tokenizer.model*",
                                       "spiece.model",
                                       "sentencepiece*.model",
                                       "*.tiktoken",
                                       "tekken.json",
                                       "special_tokens_map.json",
                                       "added_tokens.json",
                                       "vocab.json",
                                       "vocab.txt",
                                       "vocab.bpe",
                                       "encoder.json",
                                       "merges.txt",
                                       "tokenization_*.py",
                                       "chat_template.jinja",
                                       "chat_template.json",
                                       "additional_chat_templates/*.jinja"};
  return ListMatches(folder, "additional_chat_templates", kPatterns);
}

std::vector<std::string> ListInferenceFiles(const fs::path& folder) {
  constexpr const char* kPatterns[] = {"generation_config.json", "*processor_config.json",
                                       "configuration_*.py", "modeling_*.py", "custom_generate/*"};
  return ListMatches(folder, "custom_generate", kPatterns);
}

absl::StatusOr<v1::TokenizerFiles> InspectTokenizer(const fs::path& folder, const fs::path& model,
                                                    const v1::TokenizerFiles& earlier) {
  v1::TokenizerFiles all;
  all.set_folder(folder.string());
  for (const std::string& name : ListTokenizerFiles(folder))
    RETURN_IF_ERROR(AddFile(folder, name, all));
  for (const std::string& name : ListInferenceFiles(model))
    RETURN_IF_ERROR(AddFile(model, name, all));
  if (FingerprintOfJson(all).empty()) {
    ASSIGN_OR_RETURN(*all.mutable_digest(), DigestOfOtherFiles(folder));
  } else if (FingerprintOfJson(all) == FingerprintOfJson(earlier)) {
    all.set_digest(earlier.digest());
  } else {
    ASSIGN_OR_RETURN(const std::string text,
                     ReadFile(folder / kTokenizerJson, kMostCompanionBytes));
    all.set_digest(DigestOfTokenizer(text));
  }
  return all;
}

std::string DigestOfTokenizer(std::string_view text) {
  const absl::StatusOr<nlohmann::json> tokenizer = ParseJsonObject(text, kTokenizerJson);
  if (!tokenizer.ok()) return "";
  try {
    return Sha256(ListTokensAndMerges(*tokenizer));
  } catch (const nlohmann::json::exception&) {
    return "";
  }
}

}  // namespace lockstep
