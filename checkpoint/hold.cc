#include "checkpoint/hold.h"

#include <random>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "base/error.h"
#include "base/status_macros.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// A hold's text is the Unix time at which it lapses, a space, and the name that it holds.
constexpr char kPrefix[] = ".hold-";
constexpr int64_t kMostBytes = 4096;
constexpr absl::Duration kLifetime = absl::Minutes(10);
constexpr std::chrono::minutes kRenewalPeriod{1};

}  // namespace

Hold::Hold(Storage& storage, const fs::path& root)
    : storage_(storage), path_(root / absl::StrFormat("%s%08x", kPrefix, std::random_device()())) {
  if (const auto entries = storage.List(root); !entries.ok() || entries->empty()) return;
  const MutexLock lock(mutex_);
  Write();
  renewer_ = std::thread(&Hold::RenewUntilReleased, this);
}

Hold::~Hold() {
  if (!renewer_.joinable()) return;
  {
    const MutexLock lock(mutex_);
    released_ = true;
  }
  releasing_.NotifyAll();
  renewer_.join();
  storage_.Remove(path_).IgnoreError();
}

void Hold::Narrow(std::string name) {
  const MutexLock lock(mutex_);
  name_ = std::move(name);
  if (renewer_.joinable()) Write();
}

void Hold::Write() {
  WriteObject(storage_, path_,
              absl::StrCat(absl::ToUnixSeconds(absl::Now() + kLifetime), " ", name_))
      .IgnoreError();
}

void Hold::RenewUntilReleased() {
  const MutexLock lock(mutex_);
  while (!released_) {
    if (!releasing_.WaitUntil(mutex_, std::chrono::steady_clock::now() + kRenewalPeriod)) Write();
  }
}

absl::StatusOr<std::set<std::string>> HeldAmong(Storage& storage, const fs::path& root,
                                                std::span<const std::string> entries) {
  std::set<std::string> held;
  for (const std::string& entry : entries) {
    if (!entry.starts_with(kPrefix)) continue;
    const absl::StatusOr<std::unique_ptr<ObjectReader>> object = storage.Open(root / entry);
    if (ClassOf(object.status()) == ErrorClass::kJob) continue;  // It has just been released.
    RETURN_IF_ERROR(object.status());
    ASSIGN_OR_RETURN(const std::string text, ReadAll(**object, kMostBytes));
    const std::pair<std::string, std::string> parts = absl::StrSplit(text, ' ');
    int64_t lapses = 0;
    if (!absl::SimpleAtoi(parts.first, &lapses) || absl::FromUnixSeconds(lapses) < absl::Now()) {
      storage.Remove(root / entry).IgnoreError();
    } else if (parts.second.empty()) {
      held.insert(entries.begin(), entries.end());
    } else {
      held.insert(parts.second);
    }
  }
  return held;
}

}  // namespace lockstep
