// Child processes: the daemons that `lockstep train` starts, and the lines that they print.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "storage/file.h"

namespace lockstep {

// Returns the folder that holds the running program, with symbolic links resolved.
std::filesystem::path ProgramFolder();

// No child outlives this object, nor this process, however it ends. The children share its process
// group, so a terminal's Ctrl-Z and Ctrl-C reach them all. Reap() waits for any child of the
// process, so only one Children may exist at a time. Not thread-safe.
class Children {
 public:
  struct Exit {
    std::string program;
    pid_t pid;
    int status;  // As waitpid() gives it.

    bool killed() const;  // True if a signal ended the process.
    int code() const;     // The exit code, which is 1 for a process that was killed.
    std::string Describe() const;
  };

  Children();
  ~Children();

  // Starts `program` from ProgramFolder(). The error has class kJob if it is not there.
  absl::StatusOr<pid_t> Start(const std::string& program, std::vector<std::string> arguments);

  // Returns the whole lines that children have written. If there is no output, it waits until some
  // comes, a child exits or `timeout` passes.
  std::vector<std::string> ReadLines(absl::Duration timeout);

  // Returns the children that have exited since the last call, without waiting.
  std::vector<Exit> Reap();

  // Does nothing unless `pid` is a running child, so a stale pid cannot hit another process.
  void Signal(pid_t pid, int signal) const;
  void SignalAll(int signal) const;

 private:
  // One pipe is every child's stdout and stderr.
  Descriptor read_end_;
  Descriptor write_end_;
  std::string partial_line_;
  std::map<pid_t, std::string> running_;
};

}  // namespace lockstep
