#include "rpc/credentials.h"

#include "base/testing.h"

namespace lockstep {
namespace {

constexpr char kCertificate[] = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
constexpr char kKey[] = "-----BEGIN EC PRIVATE KEY-----\nBBBB\n-----END EC PRIVATE KEY-----\n";

class CredentialsTest : public testing::Test {
 protected:
  std::string File(const std::string& contents) {
    return folder_.Write(std::to_string(++files_), contents);
  }

  absl::Status ReadToken(const std::string& token) {
    return ClientCredentials::Read({.token_file = File(token)}).status();
  }

  static absl::Status Listen(const ServerCredentialFlags& flags, const std::string& host) {
    return ServerCredentials::Read(flags, {{"127.0.0.1", 1}, {host, 2}}).status();
  }

  const ScratchFolder folder_;
  int files_ = 0;
  const std::string certificate_ = File(kCertificate);
  const std::string key_ = File(kKey);
  const std::string worker_token_ = File("the-workers-own-token");
  const std::string operator_token_ = File("the-operators-own-token");
};

TEST_F(CredentialsTest, FilesThatWereSavedOnWindowsAreTrimmed) {
  const std::string mark = "\xEF\xBB\xBF";
  ASSERT_OK_AND_ASSIGN(
      const auto credentials,
      ClientCredentials::Read({.tls = {File(mark + kCertificate + "\r\n"), certificate_, key_},
                               .token_file = File(mark + "0123456789abcdef\r\n")}));
  EXPECT_EQ(credentials.tls.authority, kCertificate);
  EXPECT_EQ(credentials.tls.key, kKey);
  EXPECT_EQ(credentials.token, "0123456789abcdef");
}

TEST_F(CredentialsTest, ATokenIsOneWordOf16To1024Characters) {
  EXPECT_OK(ReadToken(std::string(16, 'x')));
  EXPECT_OK(ReadToken(std::string(1024, 'x')));
  for (const std::string& token : {std::string(), std::string(15, 'x'), std::string(1025, 'x'),
                                   std::string("two words-of-some-length")})
    EXPECT_THAT(ReadToken(token), IsBadInput("is not a token. Give --token-file"));
}

TEST_F(CredentialsTest, AMissingFileIsNamed) {
  const std::string path = folder_.path() / "absent";
  EXPECT_THAT(ClientCredentials::Read({.token_file = path}).status(),
              IsBadInput(path + ": cannot"));
}

TEST_F(CredentialsTest, APemFileOfTheWrongKindOrWithAPassphraseIsRefused) {
  EXPECT_THAT(ClientCredentials::Read({.tls = {.authority = key_}}).status(),
              IsBadInput("holds no certificate. Give --tls-ca"));
  for (const std::string& key : {certificate_, File("-----BEGIN ENCRYPTED PRIVATE KEY-----")}) {
    EXPECT_THAT(ClientCredentials::Read({.tls = {certificate_, certificate_, key}}).status(),
                IsBadInput("holds no private key. Give --tls-key"));
  }
}

TEST_F(CredentialsTest, HalfOfATlsSetupIsRefused) {
  EXPECT_THAT(ClientCredentials::Read({.tls = {certificate_, certificate_, ""}}).status(),
              IsBadInput("--tls-cert and --tls-key go together"));
  EXPECT_THAT(ClientCredentials::Read({.tls = {"", certificate_, key_}}).status(),
              IsBadInput("--tls-cert needs --tls-ca"));
  EXPECT_THAT(Listen({.tls = {.authority = certificate_}}, "localhost"),
              IsBadInput("--tls-ca needs --tls-cert"));
}

TEST_F(CredentialsTest, TheCoordinatorNeedsTwoDifferentTokensOrNone) {
  EXPECT_THAT(Listen({.worker_token_file = worker_token_}, "localhost"), IsBadInput("Give both"));
  EXPECT_THAT(Listen({.operator_token_file = worker_token_}, "localhost"), IsBadInput("Give both"));
  EXPECT_THAT(Listen({{}, worker_token_, worker_token_}, "localhost"),
              IsBadInput("has the workers' token"));
  ASSERT_OK_AND_ASSIGN(const auto credentials,
                       ServerCredentials::Read({{}, worker_token_, operator_token_}, {}));
  EXPECT_EQ(credentials.worker_token, "the-workers-own-token");
  EXPECT_EQ(credentials.operator_token, "the-operators-own-token");
}

TEST_F(CredentialsTest, ListeningBeyondLoopbackNeedsTlsAndTokensOrInsecure) {
  const TlsPaths tls = {"", certificate_, key_};
  const auto refused = IsBadInput("0.0.0.0:2 can be reached from other hosts");
  EXPECT_OK(Listen({}, "localhost"));
  EXPECT_THAT(Listen({}, "0.0.0.0"), refused);
  EXPECT_THAT(Listen({tls}, "0.0.0.0"), refused);
  EXPECT_THAT(Listen({{}, worker_token_, operator_token_}, "0.0.0.0"), refused);
  EXPECT_OK(Listen({tls, worker_token_, operator_token_}, "0.0.0.0"));
  EXPECT_OK(Listen({.insecure = true}, "0.0.0.0"));
}

TEST(SameSecret, IsTrueOnlyForEqualStrings) {
  EXPECT_TRUE(SameSecret("abc", "abc"));
  for (const char* given : {"", "ab", "abd", "xbc", "abcabc"})
    EXPECT_FALSE(SameSecret(given, "abc")) << given;
  EXPECT_FALSE(SameSecret("abc", ""));
}

}  // namespace
}  // namespace lockstep
