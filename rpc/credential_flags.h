// The flags that name certificates and tokens. credentials.h reads the files that they name. A
// path is empty if its flag was not given.
#pragma once

#include <string>

#include "base/command_line.h"

namespace lockstep {

struct TlsPaths {
  std::string authority, certificate, key;
};

// The flags of a worker, and of an operator's command.
struct ClientCredentialFlags {
  static constexpr const char* kAuthorityVariable = "LOCKSTEP_TLS_CA";
  static constexpr const char* kCertificateVariable = "LOCKSTEP_TLS_CERT";
  static constexpr const char* kKeyVariable = "LOCKSTEP_TLS_KEY";
  static constexpr const char* kTokenVariable = "LOCKSTEP_TOKEN_FILE";
  static constexpr const char* kVariables[] = {kAuthorityVariable, kCertificateVariable,
                                               kKeyVariable, kTokenVariable};

  TlsPaths tls;
  std::string token_file;

  void AddTo(CommandLine& line) {
    line.AddText("tls-ca", "FILE", &tls.authority, "use TLS, and trust this authority")
        .OrVariable(kAuthorityVariable);
    line.AddText("tls-cert", "FILE", &tls.certificate, "our certificate, for mutual TLS")
        .OrVariable(kCertificateVariable);
    line.AddText("tls-key", "FILE", &tls.key, "its key").OrVariable(kKeyVariable);
    line.AddText("token-file", "FILE", &token_file, "our token").OrVariable(kTokenVariable);
  }
};

// The flags of a coordinator.
struct ServerCredentialFlags {
  TlsPaths tls;
  std::string worker_token_file, operator_token_file;
  bool insecure = false;

  void AddTo(CommandLine& line) {
    line.AddText("tls-cert", "FILE", &tls.certificate, "use TLS, with this certificate");
    line.AddText("tls-key", "FILE", &tls.key, "its key");
    line.AddText("tls-ca", "FILE", &tls.authority,
                 "require a certificate from this authority of every client");
    line.AddText("worker-token-file", "FILE", &worker_token_file,
                 "the token that workers must have");
    line.AddText("operator-token-file", "FILE", &operator_token_file,
                 "the token that operators must have");
    line.AddSwitch("insecure", &insecure, "listen beyond loopback without TLS and tokens");
  }
};

}  // namespace lockstep
