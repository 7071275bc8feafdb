#include "storage/s3_storage.h"

#include <aws/core/Aws.h>
#include <aws/core/client/DefaultRetryStrategy.h>
#include <aws/s3/S3Client.h>
#include <aws/s3/model/AbortMultipartUploadRequest.h>
#include <aws/s3/model/CompleteMultipartUploadRequest.h>
#include <aws/s3/model/CreateMultipartUploadRequest.h>
#include <aws/s3/model/DeleteObjectRequest.h>
#include <aws/s3/model/GetObjectRequest.h>
#include <aws/s3/model/HeadObjectRequest.h>
#include <aws/s3/model/ListMultipartUploadsRequest.h>
#include <aws/s3/model/ListObjectsV2Request.h>
#include <aws/s3/model/PutObjectRequest.h>
#include <aws/s3/model/UploadPartRequest.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <future>
#include <sstream>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/error.h"
#include "base/mutex.h"
#include "base/status_macros.h"
#include "storage/address.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
namespace s3 = Aws::S3::Model;
using Aws::Http::HttpResponseCode;
using Aws::S3::S3Client;

// An upload may have 10,000 parts, so their size doubles after each thousand.
constexpr size_t kFirstPartBytes = 8 << 20;
constexpr size_t kPartsOfOneSize = 1000;
constexpr size_t kPartsInFlight = 4;
constexpr int64_t kReadAheadBytes = 8 << 20;

struct Location {
  explicit Location(const fs::path& address) : path(address) {
    std::tie(bucket, key) = std::pair<std::string, std::string>(
        absl::StrSplit(absl::StripPrefix(address.native(), kS3Prefix), absl::MaxSplits('/', 1)));
  }

  template <typename Request>
  Request To() const {
    return Request().WithBucket(bucket).WithKey(key);
  }
  // What the keys start with, if this is a folder.
  std::string prefix() const { return key.empty() ? "" : key + "/"; }

  fs::path path;
  std::string bucket, key;
};

// `refusal` is the class of an answer that the server would give again. The library has already
// retried all others.
absl::Status Check(const auto& outcome, const Location& at, std::string_view action,
                   ErrorClass refusal) {
  if (outcome.IsSuccess()) return absl::OkStatus();
  const Aws::S3::S3Error& error = outcome.GetError();
  const int code = static_cast<int>(error.GetResponseCode());
  const std::string what =
      absl::StrCat(at.path.string(), ": cannot ", action, ": ",
                   code > 0 ? absl::StrCat("HTTP ", code, " ", error.GetExceptionName(), ": ") : "",
                   absl::StripSuffix(error.GetMessage(), "."));
  if (error.ShouldRetry() || code < 300 || code >= 500) return PassingError(what);
  const char* remedy = "Check the address, AWS_REGION and AWS_ENDPOINT_URL.";
  if (error.GetErrorType() == Aws::S3::S3Errors::NO_SUCH_BUCKET)
    remedy = "Create the bucket, or correct its name.";
  if (code == 401 || code == 403 || error.GetExceptionName().ends_with("Token"))
    remedy = "Check the credentials, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.";
  return MakeError(refusal, absl::StrCat(what, ". ", remedy));
}

class Reader final : public ObjectReader {
 public:
  Reader(const S3Client& client, Location at, int64_t size)
      : client_(client), at_(std::move(at)), size_(size) {}

  const fs::path& path() const override { return at_.path; }
  int64_t size() const override { return size_; }

  // A request takes as long as some megabytes do, so a read that follows the last one reads ahead.
  absl::Status Read(int64_t offset, std::span<char> out) const override {
    if (out.empty()) return absl::OkStatus();
    const MutexLock lock(mutex_);
    const int64_t end = offset + std::ssize(out);
    const int64_t held_end = held_offset_ + std::ssize(held_);
    if (offset < held_offset_ || end > held_end) {
      const bool onward = !held_.empty() && offset >= held_offset_ && offset <= held_end;
      RETURN_IF_ERROR(
          Fetch(offset, onward ? std::max(end, std::min(offset + kReadAheadBytes, size_)) : end));
    }
    std::copy_n(held_.data() + (offset - held_offset_), out.size(), out.data());
    return absl::OkStatus();
  }

 private:
  absl::Status Fetch(int64_t first, int64_t end) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    auto outcome = client_.GetObject(
        at_.To<s3::GetObjectRequest>().WithRange(absl::StrCat("bytes=", first, "-", end - 1)));
    RETURN_IF_ERROR(Check(outcome, at_, "read", ErrorClass::kHost));
    held_offset_ = first;
    held_.resize(end - first);
    if (outcome.GetResult().GetContentLength() == end - first &&
        outcome.GetResult().GetBody().read(held_.data(), end - first))
      return absl::OkStatus();
    held_.clear();
    return PassingError(path().string(), ": cannot read: the server sent another range of bytes");
  }

  const S3Client& client_;
  const Location at_;
  const int64_t size_;
  mutable Mutex mutex_;
  mutable int64_t held_offset_ ABSL_GUARDED_BY(mutex_) = 0;
  mutable std::string held_ ABSL_GUARDED_BY(mutex_);
};

// An object that fits one part takes one request. A larger one is uploaded as it is appended.
class Writer final : public ObjectWriter {
 public:
  Writer(const S3Client& client, Location at) : client_(client), at_(std::move(at)) {}

  ~Writer() override {
    in_flight_.clear();
    if (upload_.empty()) return;
    client_.AbortMultipartUpload(at_.To<s3::AbortMultipartUploadRequest>().WithUploadId(upload_));
  }

 private:
  absl::Status DoAppend(std::string_view bytes) override {
    while (!bytes.empty()) {
      const size_t part_bytes = kFirstPartBytes << (parts_started_ / kPartsOfOneSize);
      if (buffer_.size() == part_bytes) {
        RETURN_IF_ERROR(StartPart());
        continue;
      }
      const std::string_view taken = bytes.substr(0, part_bytes - buffer_.size());
      buffer_ += taken;
      bytes.remove_prefix(taken.size());
    }
    return absl::OkStatus();
  }

  absl::Status DoCommit() override {
    if (upload_.empty()) {
      auto request = at_.To<s3::PutObjectRequest>();
      request.SetBody(TakeBuffer());
      return Checked(client_.PutObject(request));
    }
    RETURN_IF_ERROR(StartPart());
    RETURN_IF_ERROR(AwaitParts(/*left_in_flight=*/0));
    RETURN_IF_ERROR(Checked(client_.CompleteMultipartUpload(
        at_.To<s3::CompleteMultipartUploadRequest>().WithUploadId(upload_).WithMultipartUpload(
            parts_))));
    upload_.clear();
    return absl::OkStatus();
  }

  absl::Status StartPart() {
    if (upload_.empty()) {
      const auto created =
          client_.CreateMultipartUpload(at_.To<s3::CreateMultipartUploadRequest>());
      RETURN_IF_ERROR(Checked(created));
      upload_ = created.GetResult().GetUploadId();
    }
    RETURN_IF_ERROR(AwaitParts(kPartsInFlight - 1));
    auto request = at_.To<s3::UploadPartRequest>().WithUploadId(upload_).WithPartNumber(
        static_cast<int>(++parts_started_));
    request.SetBody(TakeBuffer());
    in_flight_.push_back(
        std::async(std::launch::async, [this, request] { return client_.UploadPart(request); }));
    return absl::OkStatus();
  }

  absl::Status AwaitParts(size_t left_in_flight) {
    for (; in_flight_.size() > left_in_flight; in_flight_.pop_front()) {
      const s3::UploadPartOutcome outcome = in_flight_.front().get();
      RETURN_IF_ERROR(Checked(outcome));
      parts_.AddParts(s3::CompletedPart()
                          .WithPartNumber(static_cast<int>(parts_.GetParts().size()) + 1)
                          .WithETag(outcome.GetResult().GetETag()));
    }
    return absl::OkStatus();
  }

  std::shared_ptr<std::iostream> TakeBuffer() {
    return std::make_shared<std::stringstream>(std::exchange(buffer_, {}));
  }
  absl::Status Checked(const auto& outcome) const {
    return Check(outcome, at_, "write", ErrorClass::kHost);
  }

  const S3Client& client_;
  const Location at_;
  std::string buffer_;
  std::string upload_;  // The id of the multipart upload, while one is open.
  size_t parts_started_ = 0;
  s3::CompletedMultipartUpload parts_;
  std::deque<std::future<s3::UploadPartOutcome>> in_flight_;
};

Aws::S3::S3ClientConfiguration Configuration() {
  Aws::InitAPI({});
  Aws::S3::S3ClientConfiguration settings;
  settings.retryStrategy = std::make_shared<Aws::Client::DefaultRetryStrategy>(
      /*maxRetries=*/5, /*scaleFactor=*/50);
  settings.connectTimeoutMs = 3'000;
  settings.requestTimeoutMs = 20'000;  // With no byte moving.
  // Servers other than Amazon's seldom have a host name for each bucket, or its newest checksums.
  // A checkpoint has checksums of its own.
  settings.useVirtualAddressing =
      std::getenv("AWS_ENDPOINT_URL") == nullptr && std::getenv("AWS_ENDPOINT_URL_S3") == nullptr;
  settings.checksumConfig = {Aws::Client::RequestChecksumCalculation::WHEN_REQUIRED,
                             Aws::Client::ResponseChecksumValidation::WHEN_REQUIRED};
  // The library's own default is a path of the machine that built it.
  const char* authorities = std::getenv("AWS_CA_BUNDLE");
  settings.caFile = authorities != nullptr ? authorities : "/etc/ssl/certs/ca-certificates.crt";
  return settings;
}

class Buckets final : public Storage {
 public:
  absl::StatusOr<std::unique_ptr<ObjectReader>> Open(const fs::path& path) override {
    ASSIGN_OR_RETURN(const std::optional<int64_t> size, Size(path));
    if (!size) return BadInput(path.string(), ": there is no such object. Check the address.");
    return std::make_unique<Reader>(client_, Location(path), *size);
  }

  absl::StatusOr<std::unique_ptr<ObjectWriter>> Create(const fs::path& path) override {
    return std::make_unique<Writer>(client_, Location(path));
  }

  absl::StatusOr<std::optional<int64_t>> Size(const fs::path& path) override {
    const Location at(path);
    const auto outcome = client_.HeadObject(at.To<s3::HeadObjectRequest>());
    if (!outcome.IsSuccess() && outcome.GetError().GetResponseCode() == HttpResponseCode::NOT_FOUND)
      return std::nullopt;
    RETURN_IF_ERROR(Check(outcome, at, "be examined", ErrorClass::kJob));
    return outcome.GetResult().GetContentLength();
  }

  absl::StatusOr<std::vector<std::string>> List(const fs::path& folder) override {
    return NamesIn(Location(folder), s3::ListObjectsV2Request().WithDelimiter("/"));
  }

  absl::Status Remove(const fs::path& path) override {
    const Location at(path);
    return Check(client_.DeleteObject(at.To<s3::DeleteObjectRequest>()), at, "remove",
                 ErrorClass::kHost);
  }

  absl::Status RemoveFolder(const fs::path& folder) override {
    const Location at(folder);
    ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesIn(at, {}));
    for (const std::string& name : names) RETURN_IF_ERROR(Remove(folder.native() + "/" + name));
    // A killed writer leaves its upload open. Credentials need not allow this, so it may fail.
    const auto open = client_.ListMultipartUploads(
        s3::ListMultipartUploadsRequest().WithBucket(at.bucket).WithPrefix(at.prefix()));
    for (const s3::MultipartUpload& upload : open.GetResult().GetUploads()) {
      client_.AbortMultipartUpload(at.To<s3::AbortMultipartUploadRequest>()
                                       .WithKey(upload.GetKey())
                                       .WithUploadId(upload.GetUploadId()));
    }
    // Some servers keep real folders, which outlast their objects.
    client_.DeleteObject(at.To<s3::DeleteObjectRequest>().WithKey(at.prefix()));
    return absl::OkStatus();
  }

 private:
  // Returns what follows the folder in each key, or with a delimiter in `request` up to that.
  absl::StatusOr<std::vector<std::string>> NamesIn(const Location& folder,
                                                   s3::ListObjectsV2Request request) const {
    request.WithBucket(folder.bucket).WithPrefix(folder.prefix());
    std::vector<std::string> names;
    const auto add = [&](std::string_view key) {
      key = absl::StripSuffix(absl::StripPrefix(key, folder.prefix()), "/");
      if (!key.empty()) names.emplace_back(key);
    };
    for (bool more = true; more;) {
      const auto page = client_.ListObjectsV2(request);
      RETURN_IF_ERROR(Check(page, folder, "be listed", ErrorClass::kJob));
      for (const auto& object : page.GetResult().GetContents()) add(object.GetKey());
      for (const auto& inner : page.GetResult().GetCommonPrefixes()) add(inner.GetPrefix());
      more = page.GetResult().GetIsTruncated();
      request.SetContinuationToken(page.GetResult().GetNextContinuationToken());
    }
    std::ranges::sort(names);
    return names;
  }

  const S3Client client_{Configuration()};
};

}  // namespace

Storage& S3Storage() {
  static auto* const storage = new Buckets();
  return *storage;
}

}  // namespace lockstep
