// What the codelets and the program that places them must agree on.
#pragma once

#include <cfloat>

namespace nms {

// Candidates are handled in groups, one to each bit of a word.
constexpr unsigned kGroup = 32;

// The numbers that a box is given as: (x1, y1, x2, y2), or if it is rotated (x, y, length, width, heading).
constexpr unsigned coordinatesOf(bool rotated) { return rotated ? 5 : 4; }

// A group's boxes are stored as planes of kGroup floats, one for each member of Box, so that one box is tested
// against all of them in a loop with no branch and no stride.
constexpr unsigned planesOf(bool rotated) { return rotated ? 9 : 5; }

// A detection's floats are its score, its coordinates as they were given, and its planes' values...
constexpr unsigned kScore = 0, kGiven = 1;
constexpr unsigned offerFloats(bool rotated) { return kGiven + coordinatesOf(rotated); }
constexpr unsigned detectionFloats(bool rotated) { return offerFloats(rotated) + planesOf(rotated); }
// ...and it has two tags: its row among the boxes of the whole batch, and its class.
enum Tag : unsigned { kRow, kLabel, kTags };

// The state of an image: how many boxes were kept before the last round and after it, and whether to go on.
enum Progress : unsigned { kBefore, kCount, kOpen, kProgressWords };

// A sorted candidate is the bits of its key, and its position in its image's scores.
enum Entry : unsigned { kKey, kPosition, kEntryWords };

// How far hard NMS has come through an image's window of sorted candidates. A rank is a place in that window.
enum Scan : unsigned {
  kStart,      // The last block was picked from the ranks from here...
  kCursor,     // ...to here...
  kPicked,     // ...and has this many candidates.
  kReach,      // The ranks below this have a bit in the sweepers' mask...
  kSwept,      // ...which is clear if the candidate is known to be lost. They have met this many detections.
  kOldReach,   // The same two before the sweep that is due.
  kOldSwept,   //
  kFirstChunk, // That sweep takes the detections from this chunk on, a chunk in each pass.
  kWish,       // What the image asks for next, as a sum of these:
  kScanWords
};
enum Wish : unsigned { kAnotherRound = 1, kScouting = 2, kEachPass = 4 };

// A group of scouts for each of a tile's six workers.
constexpr unsigned kScouts = 6 * kGroup;
constexpr unsigned kNoRank = ~0u;

// For the whole batch: the next pass of the sweep that is due, and how many it has.
enum Passes : unsigned { kPass, kPassCount, kPassesWords };

// The key of a score that is no candidate. It sorts last, and no score threshold is below it.
constexpr float kAbsent = -FLT_MAX;

} // namespace nms
