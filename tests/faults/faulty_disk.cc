// Makes a process's file calls fail, wait or hang. It stands between the program and the C library.
//
//   FAULTY_PATH    Only calls on paths that contain this text count.
//   FAULTY_SWITCH  A file. While it exists, its text says what happens to each such call:
//                  "fail" (EIO), "delay", "hang" (until the file goes), "unreadable" (only reads
//                  fail) or "nfs" (statfs says NFS).
//   FAULTY_CALL    If set, only the call of this number is struck, from 1, and a hang is for ever.
//   FAULTY_LOG     A file to which each call that counts adds its name, after "!" if it is struck.
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <string>

namespace {

constexpr useconds_t kDelayMicros = 100'000;

std::string Setting(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// The library's own files are read and written with system calls, which it does not intercept.
std::string Switch() {
  char text[16] = {};
  const auto file = syscall(SYS_open, Setting("FAULTY_SWITCH").c_str(), O_RDONLY);
  if (file < 0) return "";
  syscall(SYS_read, file, text, sizeof text - 1);
  syscall(SYS_close, file);
  return text;
}

void Log(const std::string& line) {
  const auto file =
      syscall(SYS_open, Setting("FAULTY_LOG").c_str(), O_WRONLY | O_APPEND | O_CREAT, 0666);
  if (file < 0) return;
  syscall(SYS_write, file, line.data(), line.size());
  syscall(SYS_close, file);
}

bool Counts(const std::string& path) {
  const std::string wanted = Setting("FAULTY_PATH");
  return !wanted.empty() && path.find(wanted) != std::string::npos;
}

std::string PathOf(const char* path) { return path; }
std::string PathOf(int descriptor) {
  char path[PATH_MAX] = {};
  const std::string link = "/proc/self/fd/" + std::to_string(descriptor);
  return readlink(link.c_str(), path, sizeof path - 1) > 0 ? path : "";
}

// Returns true if the call is to fail.
bool Strike(const std::string& name, const std::string& path) {
  static std::atomic<int> calls = 0;
  if (!Counts(path)) return false;
  const std::string only = Setting("FAULTY_CALL");
  const std::string mode = only.empty() || only == std::to_string(++calls) ? Switch() : "";
  Log((mode.empty() ? "" : "!") + name + "\n");
  if (mode == "delay") usleep(kDelayMicros);
  while (mode == "hang" && (!only.empty() || Switch() == "hang")) usleep(10'000);
  return mode == "fail" || (mode == "unreadable" && name.starts_with("pread"));
}

template <typename Result, typename... Arguments>
Result Forward(const char* name, const std::string& path, Arguments... arguments) {
  const int before = errno;
  const bool fails = Strike(name, path);
  errno = fails ? EIO : before;
  if (fails) return -1;
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(RTLD_NEXT, name))(arguments...);
}

}  // namespace

// Each function has a name of its own here, and the C library's in the object file.
#define INTERCEPT(Result, name, subject, parameters, ...)        \
  extern "C" Result Faulty_##name parameters asm(#name);         \
  extern "C" Result Faulty_##name parameters {                   \
    return Forward<Result>(#name, PathOf(subject), __VA_ARGS__); \
  }

// clang-format off
INTERCEPT(int, open, path, (const char* path, int flags, int mode), path, flags, mode)
INTERCEPT(int, openat, path, (int at, const char* path, int flags, int mode), at, path, flags, mode)
INTERCEPT(int, __xstat, path, (int version, const char* path, void* info), version, path, info)
INTERCEPT(int, mkdir, path, (const char* path, int mode), path, mode)
INTERCEPT(int, rename, to, (const char* from, const char* to), from, to)
INTERCEPT(int, remove, path, (const char* path), path)
INTERCEPT(int, fsync, file, (int file), file)
INTERCEPT(ssize_t, write, file, (int file, const void* from, size_t size), file, from, size)
INTERCEPT(ssize_t, pread, file, (int file, void* to, size_t size, off_t at), file, to, size, at)
INTERCEPT(ssize_t, pread64, file, (int file, void* to, size_t size, off_t at), file, to, size, at)
// clang-format on

extern "C" int FaultyStatfs(const char* path, struct statfs* info) asm("statfs");
extern "C" int FaultyStatfs(const char* path, struct statfs* info) {
  const int result = static_cast<int>(syscall(SYS_statfs, path, info));
  if (result == 0 && Counts(path) && Switch() == "nfs") info->f_type = NFS_SUPER_MAGIC;
  return result;
}
