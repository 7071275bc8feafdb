// Included first in sanitizer builds. abseil and protobuf change their object layouts under ASan,
// and the prebuilt libraries have the plain ones.
#pragma once

#include <absl/base/config.h>

#undef ABSL_HAVE_ADDRESS_SANITIZER
