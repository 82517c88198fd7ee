// What the codelets and the program that places them must agree on.
#pragma once

#include <cfloat>

namespace nms {

// Candidates are handled in groups, one to each bit of a word.
constexpr unsigned kGroup = 32;

// A group's boxes are stored as planes of kGroup floats, so that one box is tested against all of them in a loop
// with no branch and no stride.
enum Plane : unsigned { kX1, kY1, kX2, kY2, kArea, kPlanes };

// A detection is kDetectionFloats floats: its planes' values, its score, and its corners as they were given...
constexpr unsigned kScore = kPlanes, kCorners = kScore + 1, kDetectionFloats = kCorners + 4;
// ...and two tags: its row among the boxes of the whole batch, and its class.
enum Tag : unsigned { kRow, kLabel, kTags };

// The state of an image: how many boxes were kept before the last round and after it, and whether to go on.
enum Progress : unsigned { kBefore, kCount, kOpen, kProgressWords };

// In soft-NMS, a holder's best candidate is its score and then its corners.
constexpr unsigned kOfferFloats = 5;

// The key of a score that is no candidate. It sorts last, and no score threshold is below it.
constexpr float kAbsent = -FLT_MAX;

} // namespace nms
