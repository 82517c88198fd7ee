// Words of bits, for the codelets.
#pragma once

#include "layout.hpp"

namespace nms {

inline unsigned fewer(unsigned a, unsigned b) { return a < b ? a : b; }
inline unsigned countBits(unsigned word) { return __builtin_popcount(word); }
inline unsigned lowestBit(unsigned word) { return __builtin_ctz(word); }
inline unsigned lowBits(unsigned count) { return count < kGroup ? (1u << count) - 1 : ~0u; }

// The position of the set bit that has `skip` set bits before it.
inline unsigned selectBit(const unsigned *words, unsigned skip) {
  unsigned w = 0;
  for (; countBits(words[w]) <= skip; ++w)
    skip -= countBits(words[w]);
  unsigned position = 0;
  for (unsigned width = kGroup / 2; width > 0; width /= 2) {
    const unsigned below = countBits(words[w] >> position & ((1u << width) - 1));
    const unsigned past = below <= skip;
    skip -= past * below;
    position += past * width;
  }
  return w * kGroup + position;
}

} // namespace nms
