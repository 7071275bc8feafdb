#include "storage/crash_scenario.h"

#include <string>
#include <vector>

#include "base/testing.h"
#include "storage/faulty_file_system.h"

namespace lockstep {
namespace {

std::vector<FaultyFileSystem::ReachedDisk> WaysToCrash() {
  std::vector<FaultyFileSystem::ReachedDisk> ways = {
      nullptr, [](const std::filesystem::path&) { return true; }};
  // Each bit of the paths' hashes picks one subset.
  for (int bit = 0; bit < 32; ++bit) {
    ways.emplace_back([bit](const std::filesystem::path& path) {
      return (std::hash<std::string>()(path.native()) >> bit & 1) != 0;
    });
  }
  return ways;
}

}  // namespace

void CrashAtEveryCall(const CrashScenario& scenario) {
  const std::vector<FaultyFileSystem::ReachedDisk> ways = WaysToCrash();
  bool interrupted = true;
  for (int calls = 0; interrupted && !testing::Test::HasFailure(); ++calls) {
    for (size_t way = 0; way < ways.size() && !testing::Test::HasFailure(); ++way) {
      SCOPED_TRACE(absl::StrCat("crash after ", calls, " calls, in way ", way));
      FaultyFileSystem files;
      ASSERT_OK(scenario.prepare(files.storage()));
      // A dead process does nothing more, not even its cleaning up, so all later calls fail too.
      files.Fail({.skip = calls});
      const absl::Status acted = scenario.act(files.storage());
      interrupted = files.calls_struck() > 0;
      ASSERT_TRUE(acted.ok() || interrupted) << acted;
      files.Crash(ways[way]);
      scenario.check(files.storage(), acted.ok());
    }
  }
}

}  // namespace lockstep
