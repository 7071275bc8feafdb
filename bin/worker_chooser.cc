// The `lockstep-worker` of a wheel that was built with CUDA. A worker that links NVIDIA's libraries
// cannot start without them, so such a wheel has two, and this program turns into the one that
// suits the host. It keeps its pid, so signals and exit codes pass as if it had been that worker.
#include <dlfcn.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <optional>
#include <string>

#include "base/exit_code.h"

namespace lockstep {
namespace {

// tools/package.sh gives this program the CUDA worker's search path, so both find the same files.
std::optional<std::string> WhyNotCuda() {
  if (dlopen("libcuda.so.1", RTLD_LAZY) == nullptr)
    return std::string("this host has no NVIDIA driver (") + dlerror() + ")";
  for (const char* library : {"libnccl.so.2", "libcublasLt.so.13"}) {
    if (dlopen(library, RTLD_LAZY) != nullptr) continue;
    return std::string("a library of CUDA 13 cannot be loaded (") + dlerror() +
           "). Install lockstep-train with its extra [cuda], or add the library's folder to "
           "LD_LIBRARY_PATH";
  }
  return std::nullopt;
}

int Main(char** words) {
  const std::optional<std::string> why = WhyNotCuda();
  // worker/without_cuda.cc gives this reason to a job that wants a GPU.
  if (why) setenv("LOCKSTEP_WHY_NOT_CUDA", why->c_str(), /*overwrite=*/1);
  std::error_code ignored;
  const std::filesystem::path worker =
      std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path().parent_path() /
      "libexec" / (why ? "lockstep-worker-cpu" : "lockstep-worker-cuda");
  execv(worker.c_str(), words);
  const char* cause = std::strerror(errno);
  std::cerr << "lockstep: " << worker.string() << ": cannot be run: " << cause
            << ". Install lockstep-train again.\n";
  return kExitBadInput;
}

}  // namespace
}  // namespace lockstep

int main(int, char** argv) { return lockstep::Main(argv); }
