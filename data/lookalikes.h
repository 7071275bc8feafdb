// Files that could be read as bytes or as 16-bit tokens without an error, and are something else.
#pragma once

#include "absl/status/status.h"
#include "storage/file.h"

namespace lockstep {

// For text that is to be read as bytes: refuses archives, other encodings and binary tables.
absl::Status RefuseOtherThanText(const InputFile& file);

// For the same: refuses tables and rows of JSON, whose syntax nobody means to train on.
absl::Status RefuseRowsAsText(const InputFile& file);

// For a .bin with no index and no header: refuses wider tokens, other headers, and text.
absl::Status RefuseOtherThanShortTokens(const InputFile& file);

}  // namespace lockstep
