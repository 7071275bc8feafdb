// What nearly every file outside kernels/ includes. Parsing it is a third of a file's compile time.
#ifdef __SANITIZE_ADDRESS__
#include "tools/bazel/sanitizer_abi.h"
#endif

#include <algorithm>
#include <cmath>
#include <deque>
#include <filesystem>
#include <future>
#include <iostream>
#include <map>
#include <random>
#include <ranges>
#include <set>
#include <span>
#include <thread>
#include <variant>

#include "absl/log/check.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "google/protobuf/duration.pb.h"
#include "google/protobuf/generated_enum_reflection.h"
#include "google/protobuf/generated_message_tctable_decl.h"
#include "google/protobuf/map_entry.h"
#include "google/protobuf/map_field.h"
