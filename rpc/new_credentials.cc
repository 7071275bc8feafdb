#include "rpc/new_credentials.h"

#include <arpa/inet.h>

#include <openssl/pem.h>
#include <openssl/rand.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "base/error.h"
#include "base/status_macros.h"
#include "rpc/openssl.h"

namespace lockstep {
namespace {

constexpr int kDaysBackdated = 1;
constexpr int kDaysValid = 3653;
constexpr int kTokenBytes = 32;
constexpr int kAuthorityIdBytes = 8;

// An X.509 extension, with its value in the syntax of OpenSSL's configuration files.
struct Extension {
  int id;
  std::string value;
};

// A key, and the certificate for it.
struct Identity {
  OpenSslPtr<EVP_PKEY> key;
  OpenSslPtr<X509> certificate;
};

absl::Status OpenSslFailure(std::string_view action) {
  return HostError("OpenSSL cannot ", action, ": ", TakeOpenSslError(),
                   ". Check its configuration on this host, or supply your own credentials.");
}

absl::StatusOr<std::string> RandomHex(int bytes) {
  std::string random(bytes, '\0');
  if (RAND_bytes(reinterpret_cast<unsigned char*>(random.data()), bytes) != 1)
    return OpenSslFailure("make random bytes");
  return absl::BytesToHexString(random);
}

bool SetRandomSerialNumber(X509* certificate) {
  uint64_t serial = 0;
  return RAND_bytes(reinterpret_cast<unsigned char*>(&serial), sizeof serial) == 1 &&
         ASN1_INTEGER_set_uint64(X509_get_serialNumber(certificate), serial | 1) == 1;
}

bool SetValidity(X509* certificate) {
  return X509_time_adj_ex(X509_getm_notBefore(certificate), -kDaysBackdated, 0, nullptr) !=
             nullptr &&
         X509_time_adj_ex(X509_getm_notAfter(certificate), kDaysValid, 0, nullptr) != nullptr;
}

bool SetCommonName(X509* certificate, const std::string& name) {
  return X509_NAME_add_entry_by_txt(X509_get_subject_name(certificate), "CN", MBSTRING_ASC,
                                    reinterpret_cast<const unsigned char*>(name.c_str()),
                                    /*len=*/-1, /*loc=*/-1, /*set=*/0) == 1;
}

bool AddExtensions(X509* certificate, X509* issuer, const std::vector<Extension>& extensions) {
  X509V3_CTX context = {};
  X509V3_set_ctx(&context, issuer, certificate, nullptr, nullptr, 0);
  return std::ranges::all_of(extensions, [&](const Extension& extension) {
    const OpenSslPtr<X509_EXTENSION> encoded(
        X509V3_EXT_conf_nid(nullptr, &context, extension.id, extension.value.c_str()));
    return encoded != nullptr && X509_add_ext(certificate, encoded.get(), /*loc=*/-1) == 1;
  });
}

// Makes a key and its certificate. If `authority` is null, the certificate signs itself.
absl::StatusOr<Identity> NewIdentity(const std::string& name,
                                     const std::vector<Extension>& extensions,
                                     const Identity* authority) {
  Identity identity = {OpenSslPtr<EVP_PKEY>(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256")),
                       OpenSslPtr<X509>(X509_new())};
  X509* const certificate = identity.certificate.get();
  if (identity.key == nullptr || certificate == nullptr) return OpenSslFailure("make a key");
  const Identity& issuer = authority != nullptr ? *authority : identity;
  const bool made =
      X509_set_version(certificate, X509_VERSION_3) == 1 && SetRandomSerialNumber(certificate) &&
      SetValidity(certificate) && SetCommonName(certificate, name) &&
      X509_set_issuer_name(certificate, X509_get_subject_name(issuer.certificate.get())) == 1 &&
      X509_set_pubkey(certificate, identity.key.get()) == 1 &&
      AddExtensions(certificate, issuer.certificate.get(), extensions) &&
      X509_sign(certificate, issuer.key.get(), EVP_sha256()) > 0;
  if (!made) return OpenSslFailure("make a certificate");
  return identity;
}

// Each authority has a name of its own, so that one file can hold an old and a new one.
absl::StatusOr<Identity> NewAuthority() {
  ASSIGN_OR_RETURN(const std::string id, RandomHex(kAuthorityIdBytes));
  return NewIdentity("Lockstep authority " + id,
                     {{NID_basic_constraints, "critical,CA:TRUE,pathlen:0"},
                      {NID_key_usage, "critical,keyCertSign"},
                      {NID_subject_key_identifier, "hash"}},
                     /*authority=*/nullptr);
}

// `purpose` is "serverAuth" or "clientAuth", so that neither side's certificate serves the other.
std::vector<Extension> ExtensionsFor(std::string purpose) {
  return {{NID_basic_constraints, "critical,CA:FALSE"},
          {NID_key_usage, "critical,digitalSignature"},
          {NID_ext_key_usage, std::move(purpose)},
          {NID_subject_key_identifier, "hash"},
          {NID_authority_key_identifier, "keyid"}};
}

absl::StatusOr<Extension> ServerNames(const std::vector<std::string>& hosts) {
  const auto is_legal = [](char c) { return absl::ascii_isalnum(c) || c == '-' || c == '.'; };
  std::string names = "DNS:localhost,IP:127.0.0.1,IP:::1";
  for (const std::string& host : hosts) {
    if (in6_addr parsed = {}; inet_pton(AF_INET, host.c_str(), &parsed) == 1 ||
                              inet_pton(AF_INET6, host.c_str(), &parsed) == 1) {
      absl::StrAppend(&names, ",IP:", host);
      continue;
    }
    if (host.empty() || !std::ranges::all_of(host, is_legal)) {
      return BadInput("\"", host,
                      "\" is not a DNS name, so no certificate can name it. Use only letters, "
                      "digits, hyphens and dots.");
    }
    absl::StrAppend(&names, ",DNS:", host);
  }
  return Extension{NID_subject_alt_name, names};
}

std::string TextIn(BIO* memory) {
  char* text = nullptr;
  const size_t size = BIO_get_mem_data(memory, &text);
  return {text, size};
}

absl::StatusOr<std::string> CertificatePem(const Identity& identity) {
  const OpenSslPtr<BIO> memory(BIO_new(BIO_s_mem()));
  if (memory == nullptr || PEM_write_bio_X509(memory.get(), identity.certificate.get()) != 1)
    return OpenSslFailure("write a certificate");
  return TextIn(memory.get());
}

absl::StatusOr<std::string> KeyPem(const Identity& identity) {
  const OpenSslPtr<BIO> memory(BIO_new(BIO_s_mem()));
  if (memory == nullptr || PEM_write_bio_PrivateKey(memory.get(), identity.key.get(), nullptr,
                                                    nullptr, 0, nullptr, nullptr) != 1)
    return OpenSslFailure("write a key");
  return TextIn(memory.get());
}

}  // namespace

absl::StatusOr<std::map<std::string, std::string>> NewCredentials(
    const std::vector<std::string>& hosts) {
  std::vector<Extension> server_extensions = ExtensionsFor("serverAuth");
  ASSIGN_OR_RETURN(server_extensions.emplace_back(), ServerNames(hosts));
  ASSIGN_OR_RETURN(const Identity authority, NewAuthority());
  ASSIGN_OR_RETURN(const Identity server,
                   NewIdentity("Lockstep coordinator", server_extensions, &authority));
  ASSIGN_OR_RETURN(const Identity client,
                   NewIdentity("Lockstep client", ExtensionsFor("clientAuth"), &authority));

  std::map<std::string, std::string> files;
  ASSIGN_OR_RETURN(files["ca.crt"], CertificatePem(authority));
  ASSIGN_OR_RETURN(files["server.crt"], CertificatePem(server));
  ASSIGN_OR_RETURN(files["server.key"], KeyPem(server));
  ASSIGN_OR_RETURN(files["client.crt"], CertificatePem(client));
  ASSIGN_OR_RETURN(files["client.key"], KeyPem(client));
  ASSIGN_OR_RETURN(files["worker-token"], RandomHex(kTokenBytes));
  ASSIGN_OR_RETURN(files["operator-token"], RandomHex(kTokenBytes));
  return files;
}

}  // namespace lockstep
