// Users' text on its way to a terminal or into a message between processes.
#pragma once

#include <string>
#include <string_view>

namespace lockstep {

bool IsUtf8(std::string_view text);

// Returns one line of valid UTF-8 that no terminal takes for a command. Each byte of a control
// character, and each byte that is not UTF-8, is written as \xNN.
std::string Printable(std::string_view text);

}  // namespace lockstep
