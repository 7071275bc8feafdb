#include "coordinator/server/streams.h"

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/net.h"
#include "coordinator/server/operator_service.h"

namespace lockstep {
namespace {

constexpr int kMaxWorkerMessageBytes = 4 << 20;
constexpr std::chrono::milliseconds kLinger{200};

// Streams carry bytes, so that a message for all of them is serialised once.
using Reactor = grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>;

std::shared_ptr<grpc::ServerCredentials> TransportOf(const TlsFiles& tls) {
  if (tls.certificate.empty()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(
      tls.authority.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                            : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = tls.authority;
  options.pem_key_cert_pairs = {{tls.key, tls.certificate}};
  return grpc::SslServerCredentials(options);
}

class Refused final : public Reactor {
 public:
  explicit Refused(const grpc::Status& why) { Finish(why); }
  void OnDone() override { delete this; }
};

class GrpcStreams final
    : public Streams,
      public v1::Coordinator::WithRawCallbackMethod_Work<v1::Coordinator::Service> {
 public:
  explicit GrpcStreams(ServerCredentials credentials)
      : credentials_(std::move(credentials)),
        operators_(credentials_, [this](OperatorService::Call call) {
          const std::scoped_lock lock(mutex_);
          if (!closing_) calls_.push_back(std::move(call));
          changed_.notify_one();
        }) {}

  ~GrpcStreams() override {
    if (server_ == nullptr) return;
    {
      const std::scoped_lock lock(mutex_);
      closing_ = true;
      calls_.clear();
    }
    server_->Shutdown(std::chrono::system_clock::now() + kLinger);
  }

  bool Start(const HostPort& address) {
    address_ = address;
    grpc::ServerBuilder builder;
    builder.AddListeningPort(address.ToString(), TransportOf(credentials_.tls), &address_.port);
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);  // Or two runs could share a port.
    builder.SetMaxReceiveMessageSize(kMaxWorkerMessageBytes);
    builder.RegisterService(this);
    builder.RegisterService(&operators_);
    server_ = builder.BuildAndStart();
    return server_ != nullptr;
  }

  HostPort address() const override { return address_; }

  std::vector<Event> Take(absl::Duration timeout) override {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, absl::ToChronoNanoseconds(timeout),
                      [&] { return !events_.empty() || !calls_.empty(); });
    return std::exchange(events_, {});
  }

  void Attend(Desk& desk) override {
    std::unique_lock lock(mutex_);
    const std::vector<OperatorService::Call> calls = std::exchange(calls_, {});
    lock.unlock();
    for (const OperatorService::Call& call : calls) call(desk);
  }

  void HangUp(StreamId id) override {
    if (const std::shared_ptr<Stream> stream = Find(id)) stream->Close();
  }

  void Deliver(const Send& send) override {
    const grpc::Slice serialised(send.message.SerializeAsString());
    const grpc::ByteBuffer bytes(&serialised, 1);
    for (const StreamId id : send.to) {
      if (const std::shared_ptr<Stream> stream = Find(id))
        stream->Queue(bytes, send.message.has_finish());
    }
  }

  Reactor* Work(grpc::CallbackServerContext* context) override {
    if (const grpc::Status allowed =
            Authorize(*context, credentials_.worker_token, credentials_.operator_token);
        !allowed.ok())
      return new Refused(allowed);
    const std::scoped_lock lock(mutex_);
    const StreamId id = ++last_id_;
    return (open_[id] = std::make_shared<Stream>(*this, id)).get();
  }

 private:
  // gRPC allows one write at a time, and one Finish, after which nothing may be started.
  class Stream final : public Reactor {
   public:
    Stream(GrpcStreams& owner, StreamId id) : owner_(owner), id_(id) { StartRead(&incoming_); }

    void Queue(const grpc::ByteBuffer& bytes, bool last) {
      const std::scoped_lock lock(mutex_);
      if (closing_) return;
      closing_ = last;
      outgoing_.push_back(bytes);
      if (outgoing_.size() == 1) StartWrite(&outgoing_.front());
    }

    void Close() {
      const std::scoped_lock lock(mutex_);
      if (!std::exchange(closing_, true) && outgoing_.empty()) Finish(grpc::Status::OK);
    }

    void OnReadDone(bool ok) override {
      v1::WorkerMessage message;
      if (!ok ||
          !grpc::SerializationTraits<v1::WorkerMessage>::Deserialize(&incoming_, &message).ok())
        return Close();
      owner_.Post({id_, std::move(message)});
      const std::scoped_lock lock(mutex_);
      if (!closing_) StartRead(&incoming_);
    }

    void OnWriteDone(bool ok) override {
      const std::scoped_lock lock(mutex_);
      outgoing_.pop_front();
      if (!ok) {
        outgoing_.clear();
        closing_ = true;
      }
      if (!outgoing_.empty()) return StartWrite(&outgoing_.front());
      if (closing_) Finish(grpc::Status::OK);
    }

    void OnDone() override { owner_.Post({id_, std::nullopt}); }  // Deletes this.

   private:
    GrpcStreams& owner_;
    const StreamId id_;
    grpc::ByteBuffer incoming_;
    std::mutex mutex_;
    std::deque<grpc::ByteBuffer> outgoing_;  // The first is being written.
    bool closing_ = false;
  };

  std::shared_ptr<Stream> Find(StreamId id) {
    const std::scoped_lock lock(mutex_);
    const auto found = open_.find(id);
    return found == open_.end() ? nullptr : found->second;
  }

  void Post(Event event) {
    const std::scoped_lock lock(mutex_);
    if (!event.message) open_.erase(event.stream);
    events_.push_back(std::move(event));
    changed_.notify_one();
  }

  const ServerCredentials credentials_;
  OperatorService operators_;
  HostPort address_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<StreamId, std::shared_ptr<Stream>> open_;
  std::vector<Event> events_;
  std::vector<OperatorService::Call> calls_;
  bool closing_ = false;
  StreamId last_id_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Streams>> Streams::Listen(const HostPort& address,
                                                         const ServerCredentials& credentials) {
  auto streams = std::make_unique<GrpcStreams>(credentials);
  if (streams->Start(address)) return streams;
  return absl::UnavailableError(absl::StrCat(
      "cannot listen on ", address.ToString(),
      ": the port is taken, or the address is not this machine's. Change --listen.",
      credentials.tls.key.empty() ? "" : " Or --tls-key is not the key of --tls-cert."));
}

}  // namespace lockstep
