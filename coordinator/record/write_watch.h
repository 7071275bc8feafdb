// Notices when another program writes to the record's files. SQLite takes them on trust, and would
// go on adding steps to a record that nobody can read.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <utility>

namespace lockstep {

// A sign is no proof of damage: a backup tool may have folded the log into the record. And a
// write that keeps a file's size is missed if it coincides with one's own.
class WriteWatch {
 public:
  explicit WriteWatch(const std::filesystem::path& record);

  // Call these around each write of one's own.
  void BeforeWriting() { Look(/*have_written=*/false); }
  void AfterWriting() { Look(/*have_written=*/true); }

  // Returns whether there has been a sign of another writer since Clear().
  bool Disturbed();
  void Clear() { disturbed_ = false; }

 private:
  struct File {
    std::filesystem::path path;
    int64_t size = 0;
    std::pair<int64_t, int64_t> modified;  // Seconds and nanoseconds.
  };

  void Look(bool have_written);

  std::array<File, 2> files_;  // The record and its log.
  bool disturbed_ = false;
};

}  // namespace lockstep
