// The checksum of stored files.
#pragma once

#include <cstdint>
#include <string_view>

namespace lockstep {

// Extends `crc`, the CRC-32C of some earlier bytes, to cover `bytes` too. Start from 0.
uint32_t ExtendCrc(uint32_t crc, std::string_view bytes);

}  // namespace lockstep
