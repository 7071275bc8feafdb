#include "rpc/credentials.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/command_line.h"
#include "base/error.h"
#include "base/net.h"
#include "base/status_macros.h"
#include "storage/file.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxPemBytes = 1 << 20;
constexpr size_t kShortestToken = 16;
constexpr size_t kLongestToken = 1024;

absl::StatusOr<std::string> ReadTrimmed(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxPemBytes));
  return std::string(absl::StripAsciiWhitespace(absl::StripPrefix(text, "\xEF\xBB\xBF")));
}

absl::StatusOr<std::string> ReadPem(const CommandLine& line, const std::string& flag,
                                    std::string_view kind) {
  if (!line.Has(flag)) return "";
  ASSIGN_OR_RETURN(const std::string text, ReadTrimmed(line.Get(flag)));
  if (!absl::StrContains(text, absl::StrCat(kind, "-----")) ||
      absl::StrContains(text, "ENCRYPTED")) {
    return BadInput(line.Get(flag), ": holds no ", absl::AsciiStrToLower(kind), ". Give --", flag,
                    " a PEM file that has no passphrase.");
  }
  return text + "\n";
}

absl::StatusOr<std::string> ReadToken(const CommandLine& line, const std::string& flag) {
  if (!line.Has(flag)) return "";
  ASSIGN_OR_RETURN(std::string token, ReadTrimmed(line.Get(flag)));
  if (token.size() < kShortestToken || token.size() > kLongestToken ||
      !std::ranges::all_of(token, absl::ascii_isgraph)) {
    return BadInput(line.Get(flag), ": is not a token. Give --", flag, " a file with one word of ",
                    kShortestToken, " to ", kLongestToken,
                    " ASCII characters, as `openssl rand -hex 32` writes.");
  }
  return token;
}

absl::StatusOr<TlsFiles> ReadTls(const CommandLine& line) {
  if (line.Has("tls-cert") != line.Has("tls-key"))
    return BadInput("--tls-cert and --tls-key go together. Give both.");
  TlsFiles files;
  ASSIGN_OR_RETURN(files.authority, ReadPem(line, "tls-ca", "CERTIFICATE"));
  ASSIGN_OR_RETURN(files.certificate, ReadPem(line, "tls-cert", "CERTIFICATE"));
  ASSIGN_OR_RETURN(files.key, ReadPem(line, "tls-key", "PRIVATE KEY"));
  return files;
}

}  // namespace

std::vector<Flag> ClientCredentials::With(std::vector<Flag> flags) {
  flags.insert(flags.end(),
               {{"tls-ca", "FILE", "use TLS, and trust this authority", false, "LOCKSTEP_TLS_CA"},
                {"tls-cert", "FILE", "our certificate, for mutual TLS", false, "LOCKSTEP_TLS_CERT"},
                {"tls-key", "FILE", "its key", false, "LOCKSTEP_TLS_KEY"},
                {"token-file", "FILE", "our token", false, "LOCKSTEP_TOKEN_FILE"}});
  return flags;
}

absl::StatusOr<ClientCredentials> ClientCredentials::Read(const CommandLine& line) {
  ClientCredentials credentials;
  ASSIGN_OR_RETURN(credentials.tls, ReadTls(line));
  ASSIGN_OR_RETURN(credentials.token, ReadToken(line, "token-file"));
  if (line.Has("tls-cert") && !line.Has("tls-ca"))
    return BadInput("--tls-cert needs --tls-ca, the authority of the coordinator's certificate.");
  return credentials;
}

std::vector<Flag> ServerCredentials::With(std::vector<Flag> flags) {
  flags.insert(flags.end(),
               {{"tls-cert", "FILE", "use TLS, with this certificate"},
                {"tls-key", "FILE", "its key"},
                {"tls-ca", "FILE", "require a certificate from this authority of every client"},
                {"worker-token-file", "FILE", "the token that workers must have"},
                {"operator-token-file", "FILE", "the token that operators must have"},
                {"insecure", "", "listen beyond loopback without TLS and tokens"}});
  return flags;
}

absl::StatusOr<ServerCredentials> ServerCredentials::Read(const CommandLine& line,
                                                          const std::vector<HostPort>& addresses) {
  ServerCredentials credentials;
  ASSIGN_OR_RETURN(credentials.tls, ReadTls(line));
  ASSIGN_OR_RETURN(credentials.worker_token, ReadToken(line, "worker-token-file"));
  ASSIGN_OR_RETURN(credentials.operator_token, ReadToken(line, "operator-token-file"));
  const bool tokens = !credentials.worker_token.empty();
  if (line.Has("tls-ca") && !line.Has("tls-cert"))
    return BadInput("--tls-ca needs --tls-cert and --tls-key.");
  if (tokens == credentials.operator_token.empty())
    return BadInput("--worker-token-file and --operator-token-file go together. Give both.");
  if (tokens && credentials.worker_token == credentials.operator_token)
    return BadInput(line.Get("operator-token-file"),
                    ": has the workers' token. Give operators one of their own.");
  for (const HostPort& address : addresses) {
    if (address.IsLoopback() || line.Has("insecure") || (tokens && line.Has("tls-cert"))) continue;
    return BadInput(address.ToString(),
                    " can be reached from other hosts. Give --tls-cert, --tls-key, "
                    "--worker-token-file and --operator-token-file, or on a network that you "
                    "trust, --insecure.");
  }
  return credentials;
}

bool SameSecret(std::string_view given, std::string_view secret) {
  size_t difference = given.size() ^ secret.size();
  for (size_t i = 0; i < given.size() && !secret.empty(); ++i)
    difference |= static_cast<uint8_t>(given[i] ^ secret[i % secret.size()]);
  return difference == 0;
}

}  // namespace lockstep
