// What a program tells the person who runs it.
#pragma once

#include <string_view>

namespace lockstep {

// Writes "program: message" to stderr as one whole line. Any thread may call it.
void Log(std::string_view message);

}  // namespace lockstep
