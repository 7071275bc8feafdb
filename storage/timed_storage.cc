#include "storage/timed_storage.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/status_macros.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr int kMostCalls = 256;  // Under way in the whole process, with those left behind.
constexpr double kSlowestCommitBytesPerSecond = 10e6;
constexpr int kFolderRemovalFactor = 4;

// `call` must own all that it uses, since it may outlive the caller.
template <typename Call>
std::invoke_result_t<Call> Within(absl::Duration patience, const fs::path& path, Call call) {
  static std::atomic<int> calls = 0;
  if (++calls > kMostCalls) {
    --calls;
    return PassingError(path.string(), ": its storage hangs, with ", kMostCalls,
                        " calls unanswered");
  }
  std::promise<std::invoke_result_t<Call>> promise;
  auto result = promise.get_future();
  std::thread([call = std::move(call), promise = std::move(promise)]() mutable {
    // The call is destroyed before its result is handed over, so the caller then shares nothing.
    auto value = Call(std::move(call))();
    --calls;
    promise.set_value(std::move(value));
  }).detach();
  // The time is counted in slices, so that a process that was stopped does not blame its storage.
  constexpr absl::Duration kSlice = absl::Milliseconds(100);
  for (absl::Duration left = patience; left > absl::ZeroDuration(); left -= kSlice) {
    if (result.wait_for(absl::ToChronoNanoseconds(std::min(left, kSlice))) ==
        std::future_status::ready)
      return result.get();
  }
  return PassingError(path.string(), ": its storage has not answered in ",
                      absl::FormatDuration(absl::Trunc(patience, absl::Milliseconds(1))));
}

class TimedReader final : public ObjectReader {
 public:
  TimedReader(std::unique_ptr<ObjectReader> inner, absl::Duration patience)
      : inner_(std::move(inner)), patience_(patience) {}

  const fs::path& path() const override { return inner_->path(); }
  int64_t size() const override { return inner_->size(); }

  absl::Status Read(int64_t offset, std::span<char> out) const override {
    const auto bytes = std::make_shared_for_overwrite<char[]>(out.size());
    RETURN_IF_ERROR(Within(patience_, path(), [inner = inner_, offset, bytes, size = out.size()] {
      return inner->Read(offset, {bytes.get(), size});
    }));
    std::copy_n(bytes.get(), out.size(), out.data());
    return absl::OkStatus();
  }

 private:
  const std::shared_ptr<ObjectReader> inner_;
  const absl::Duration patience_;
};

class TimedWriter final : public ObjectWriter {
 public:
  TimedWriter(std::unique_ptr<ObjectWriter> inner, fs::path path, absl::Duration patience)
      : inner_(std::move(inner)), path_(std::move(path)), patience_(patience) {}

  // To discard an unfinished object is a storage call too.
  ~TimedWriter() override {
    Within(patience_, path_, [last = std::move(inner_)] { return absl::OkStatus(); }).IgnoreError();
  }

 private:
  absl::Status DoAppend(std::string_view bytes) override {
    return Within(patience_, path_,
                  [inner = inner_, copy = std::string(bytes)] { return inner->Append(copy); });
  }

  absl::Status DoCommit() override {
    return Within(patience_ + absl::Seconds(size() / kSlowestCommitBytesPerSecond), path_,
                  [inner = inner_] { return inner->Commit(); });
  }

  std::shared_ptr<ObjectWriter> inner_;
  const fs::path path_;
  const absl::Duration patience_;
};

class TimedStorage final : public Storage {
 public:
  TimedStorage(Storage& inner, absl::Duration patience) : inner_(&inner), patience_(patience) {}

  absl::StatusOr<std::unique_ptr<ObjectReader>> Open(const fs::path& path) override {
    ASSIGN_OR_RETURN(auto reader, Call(&Storage::Open, path, patience_));
    return std::make_unique<TimedReader>(std::move(reader), patience_);
  }
  absl::StatusOr<std::unique_ptr<ObjectWriter>> Create(const fs::path& path) override {
    ASSIGN_OR_RETURN(auto writer, Call(&Storage::Create, path, patience_));
    return std::make_unique<TimedWriter>(std::move(writer), path, patience_);
  }
  absl::StatusOr<std::optional<int64_t>> Size(const fs::path& path) override {
    return Call(&Storage::Size, path, patience_);
  }
  absl::StatusOr<std::vector<std::string>> List(const fs::path& folder) override {
    return Call(&Storage::List, folder, patience_);
  }
  absl::Status Remove(const fs::path& path) override {
    return Call(&Storage::Remove, path, patience_);
  }
  absl::Status RemoveFolder(const fs::path& folder) override {
    return Call(&Storage::RemoveFolder, folder, kFolderRemovalFactor * patience_);
  }

 private:
  template <typename Result>
  Result Call(Result (Storage::*method)(const fs::path&), const fs::path& path,
              absl::Duration patience) {
    return Within(patience, path,
                  [inner = inner_, method, path] { return (inner->*method)(path); });
  }

  Storage* const inner_;
  const absl::Duration patience_;
};

}  // namespace

std::unique_ptr<Storage> WithDeadlines(Storage& inner, absl::Duration patience) {
  return std::make_unique<TimedStorage>(inner, patience);
}

}  // namespace lockstep
