#include "base/log.h"

#include <cerrno>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace lockstep {

void Log(std::string_view message) {
  std::cerr << absl::StrCat(program_invocation_short_name, ": ", Printable(message), "\n");
}

}  // namespace lockstep
