// The checksum of stored files.
#pragma once

#include <cstdint>
#include <string_view>

namespace lockstep {

// The CRC-32C of the bytes that gave `crc`, followed by these. That of no bytes is 0.
uint32_t ExtendCrc(uint32_t crc, std::string_view bytes);

}  // namespace lockstep
