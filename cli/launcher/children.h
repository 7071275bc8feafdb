// The daemons that `lockstep train` starts.
#pragma once

#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "storage/file.h"

namespace lockstep {

// No child outlives this object, or the process, however that ends. They share its process group,
// so a terminal's Ctrl-Z and Ctrl-C reach them all.
class Children {
 public:
  struct Exit {
    std::string program;
    pid_t pid;
    int status;  // From waitpid.

    int code() const;  // 1 for a death by a signal.
    std::string Describe() const;
  };

  Children();
  ~Children();

  // Starts a program from the folder that this one is in.
  absl::StatusOr<pid_t> Start(const std::string& program, std::vector<std::string> arguments);

  // The whole lines that children have written. Waits up to `timeout` for some, or a death.
  std::vector<std::string> ReadLines(absl::Duration timeout);

  std::vector<Exit> Reap();
  void Signal(pid_t pid, int signal) const;  // Only if it is a child.
  void SignalAll(int signal) const;

 private:
  Descriptor read_end_;  // Of the pipe that is every child's stdout and stderr.
  Descriptor write_end_;
  std::string partial_line_;
  std::map<pid_t, std::string> running_;
};

}  // namespace lockstep
