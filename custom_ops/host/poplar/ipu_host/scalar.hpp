#pragma once

namespace ipu_host {

constexpr unsigned kWorkers = 6;

enum class Scalar { Bool, Char, SignedChar, UnsignedChar, Short, UnsignedShort, Int, Unsigned, Half, Float };

} // namespace ipu_host
