// WhyCallFailed() reads gRPC's error texts, so these tests provoke the real ones.
#include "rpc/dial.h"

#include <openssl/crypto.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include "base/testing.h"
#include "grpcpp/generic/callback_generic_service.h"
#include "rpc/loopback.h"

namespace lockstep {
namespace {

using testing::HasSubstr;

template <typename Write>
std::string Pem(Write write) {
  const std::unique_ptr<BIO, decltype(&BIO_free)> out(BIO_new(BIO_s_mem()), BIO_free);
  CHECK_EQ(write(out.get()), 1);
  char* text = nullptr;
  const size_t size = BIO_get_mem_data(out.get(), &text);
  return {text, size};
}

// Makes a certificate for `name`, such as "IP:127.0.0.1", that is its own authority.
TlsFiles SelfSigned(const char* name) {
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(
      EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"), EVP_PKEY_free);
  const std::unique_ptr<X509, decltype(&X509_free)> owner(X509_new(), X509_free);
  X509* certificate = owner.get();
  X509_set_version(certificate, X509_VERSION_3);
  X509_gmtime_adj(X509_getm_notBefore(certificate), -3600);
  X509_gmtime_adj(X509_getm_notAfter(certificate), 3600);
  X509_set_pubkey(certificate, key.get());
  const std::unique_ptr<X509_NAME, decltype(&X509_NAME_free)> subject(X509_NAME_new(),
                                                                      X509_NAME_free);
  X509_NAME_add_entry_by_txt(subject.get(), "CN", MBSTRING_ASC,
                             reinterpret_cast<const unsigned char*>("test"), -1, -1, 0);
  X509_set_subject_name(certificate, subject.get());
  X509_set_issuer_name(certificate, subject.get());
  X509_EXTENSION* names = X509V3_EXT_conf_nid(nullptr, nullptr, NID_subject_alt_name, name);
  X509_add_ext(certificate, names, -1);
  X509_EXTENSION_free(names);
  CHECK_GT(X509_sign(certificate, key.get(), EVP_sha256()), 0);

  const std::string pem = Pem([&](BIO* out) { return PEM_write_bio_X509(out, certificate); });
  const std::string key_pem = Pem([&](BIO* out) {
    return PEM_write_bio_PrivateKey(out, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
  });
  return {.authority = pem, .certificate = pem, .key = key_pem};
}

// Answers every call with its authorization header, followed by `padding` spaces.
class EchoService final : public grpc::CallbackGenericService {
 public:
  std::atomic<size_t> padding = 0;

 private:
  class Reactor final : public grpc::ServerGenericBidiReactor {
   public:
    explicit Reactor(const std::string& reply) {
      const grpc::Slice slice(reply);
      reply_ = grpc::ByteBuffer(&slice, 1);
      StartWriteAndFinish(&reply_, {}, grpc::Status::OK);
    }
    void OnDone() override { delete this; }

   private:
    grpc::ByteBuffer reply_;
  };

  grpc::ServerGenericBidiReactor* CreateReactor(
      grpc::GenericCallbackServerContext* context) override {
    const auto header = context->client_metadata().find("authorization");
    const std::string text = header == context->client_metadata().end()
                                 ? "none"
                                 : std::string(header->second.begin(), header->second.end());
    return new Reactor(text + std::string(padding, ' '));
  }
};

class DialTest : public testing::Test {
 protected:
  // gRPC's threads may outlive main(). OpenSSL's clean-up at exit would strand their random
  // generators, which ASan then reports as leaks.
  static void SetUpTestSuite() {
    CHECK_EQ(OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr), 1);
  }

  void Serve(const std::shared_ptr<grpc::ServerCredentials>& credentials =
                 grpc::InsecureServerCredentials()) {
    grpc::ServerBuilder builder;
    builder.AddListeningPort(port_.address().ToString(), credentials);
    builder.RegisterCallbackGenericService(&service_);
    server_ = builder.BuildAndStart();
    CHECK(server_ != nullptr);
  }

  // The server requires a certificate of its clients.
  void ServeTls(const TlsFiles& server) {
    grpc::SslServerCredentialsOptions options(
        GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
    options.pem_root_certs = client_.authority;
    options.pem_key_cert_pairs = {{server.key, server.certificate}};
    Serve(grpc::SslServerCredentials(options));
  }

  TlsFiles ClientTrusting(const TlsFiles& server) const {
    return {server.authority, client_.certificate, client_.key};
  }

  absl::StatusOr<std::string> Call(const TlsFiles& tls = {}, const std::string& token = "") {
    grpc::ClientContext context;
    AddToken(token, context);
    const RawReply reply = CallRaw(Dial(port_.address(), tls), "/test/Echo", context);
    if (!reply.status.ok()) return WhyCallFailed(reply.status, port_.address());
    return reply.bytes;
  }

  const TlsFiles client_ = SelfSigned("DNS:client");
  const ReservedPort port_;
  EchoService service_;
  std::unique_ptr<grpc::Server> server_;
};

void ExpectError(const absl::Status& status, ErrorClass error_class, const std::string& text) {
  EXPECT_EQ(ClassOf(status), error_class) << status;
  EXPECT_THAT(status.message(), HasSubstr(text));
}

TEST_F(DialTest, ATokenTravelsAsABearerHeader) {
  Serve();
  EXPECT_EQ(Call({}, "secret").value(), "Bearer secret");
  EXPECT_EQ(Call().value(), "none");
}

TEST_F(DialTest, TakesAReplyBeyondGrpcsDefaultLimit) {
  Serve();
  service_.padding = 5 << 20;
  ASSERT_OK_AND_ASSIGN(const std::string reply, Call());
  EXPECT_GT(reply.size(), 5 << 20);
}

TEST_F(DialTest, IgnoresTheHostsProxy) {
  Serve();
  const ReservedPort dead_proxy;
  setenv("grpc_proxy", ("http://" + dead_proxy.address().ToString()).c_str(), /*replace=*/1);
  EXPECT_OK(Call().status());
  unsetenv("grpc_proxy");
}

TEST_F(DialTest, AClosedPortIsAPassingError) {
  ExpectError(Call().status(), ErrorClass::kPassing, "nothing listens there");
}

TEST_F(DialTest, MutualTlsConnects) {
  const TlsFiles server = SelfSigned("IP:127.0.0.1");
  ServeTls(server);
  EXPECT_OK(Call(ClientTrusting(server)).status());
}

TEST_F(DialTest, AServerFromAnotherAuthorityIsTheJobsError) {
  ServeTls(SelfSigned("IP:127.0.0.1"));
  ExpectError(Call(ClientTrusting(SelfSigned("IP:127.0.0.1"))).status(), ErrorClass::kJob,
              "--tls-ca does not vouch for");
}

TEST_F(DialTest, AServerWithAnotherNameIsRefusedAsAPassingError) {
  const TlsFiles server = SelfSigned("DNS:elsewhere");
  ServeTls(server);
  ExpectError(Call(ClientTrusting(server)).status(), ErrorClass::kPassing,
              "Peer name 127.0.0.1 is not in peer certificate");
}

TEST_F(DialTest, AServerThatHangsUpOnTheClientPointsToTheTlsFlags) {
  const TlsFiles server = SelfSigned("IP:127.0.0.1");
  ServeTls(server);
  for (const TlsFiles& client : {TlsFiles(), TlsFiles{.authority = server.authority}})
    ExpectError(Call(client).status(), ErrorClass::kPassing, "Check --tls-ca, --tls-cert");
}

TEST(WhyCallFailed, OnlyTheCoordinatorsRefusalsAreTheJobsErrors) {
  const auto why = [](grpc::StatusCode code) { return WhyCallFailed({code, "no"}, {"host", 1}); };
  for (const auto code : {grpc::UNAUTHENTICATED, grpc::PERMISSION_DENIED})
    ExpectError(why(code), ErrorClass::kJob, "host:1 refused the call: no. Check --token-file.");
  ExpectError(why(grpc::INVALID_ARGUMENT), ErrorClass::kJob, "no");
  // A stream that ends with OK, and no Finish, is to be opened again too.
  for (const auto code : {grpc::OK, grpc::CANCELLED, grpc::DEADLINE_EXCEEDED, grpc::INTERNAL})
    EXPECT_EQ(ClassOf(why(code)), ErrorClass::kPassing) << code;
}

}  // namespace
}  // namespace lockstep
