// Upright and rotated boxes, for the codelets. Both are always float: a 256 x 256 box already overflows half.
#pragma once

#include "bits.hpp"

#include <cmath>

namespace nms {

inline float lesser(float a, float b) { return a < b ? a : b; }
inline float greater(float a, float b) { return a > b ? a : b; }
inline float clamp(float value, float limit) { return lesser(greater(value, -limit), limit); }

// A box without area intersects nothing, so its IoU is 0 whatever area it is given; giving it 1 keeps 0 / 0 from
// trapping when floating-point checks are on.
inline float divisible(float area) { return area > 0.0f ? area : 1.0f; }

template <bool Rotated> struct Box;

template <> struct Box<false> {
  float x1, y1, x2, y2, area;

  // Whether a box may be kept at all. Sides are compared one by one, because their product could underflow.
  template <class T> static bool usable(const T *given, bool needsArea) {
    const float a = given[0], b = given[1], c = given[2], d = given[3];
    return (a == a) & (b == b) & (c == c) & (d == d) & ((!needsArea) | ((a != c) & (b != d)));
  }

  // Takes corners in either order.
  template <class T> static Box of(const T *given) {
    const float a = given[0], b = given[1], c = given[2], d = given[3];
    const float x1 = lesser(a, c), y1 = lesser(b, d), x2 = greater(a, c), y2 = greater(b, d);
    return {x1, y1, x2, y2, divisible((x2 - x1) * (y2 - y1))};
  }

  static Box load(const float *from, unsigned stride) {
    return {from[0], from[stride], from[2 * stride], from[3 * stride], from[4 * stride]};
  }

  void store(float *to, unsigned stride) const {
    to[0] = x1, to[stride] = y1, to[2 * stride] = x2, to[3 * stride] = y2, to[4 * stride] = area;
  }
};

template <> struct Box<true> {
  float x, y, halfLength, halfWidth, cos, sin, area;
  float reachX, reachY; // From the centre to the sides of an upright box that holds it, with room for rounding.

  template <class T> static bool usable(const T *given, bool needsArea) {
    bool finite = true;
    for (unsigned c = 0; c < coordinatesOf(true); ++c)
      finite &= std::fabs(static_cast<float>(given[c])) <= FLT_MAX;
    return finite && !(needsArea && (static_cast<float>(given[2]) == 0.0f || static_cast<float>(given[3]) == 0.0f));
  }

  template <class T> static Box of(const T *given) {
    if (!usable(given, true))
      return {0.0f, 0.0f, 0.0f, 0.0f, 1.0f, 0.0f, 1.0f, 0.0f, 0.0f};
    const float x = given[0], y = given[1], heading = given[4], cos = std::cos(heading), sin = std::sin(heading);
    const float length = std::fabs(static_cast<float>(given[2])), width = std::fabs(static_cast<float>(given[3]));
    const float reachX = 0.5005f * (length * std::fabs(cos) + width * std::fabs(sin));
    const float reachY = 0.5005f * (length * std::fabs(sin) + width * std::fabs(cos));
    return {x, y, 0.5f * length, 0.5f * width, cos, sin, divisible(length * width), reachX, reachY};
  }

  static Box load(const float *from, unsigned stride) {
    return {from[0],          from[stride],     from[2 * stride], from[3 * stride], from[4 * stride],
            from[5 * stride], from[6 * stride], from[7 * stride], from[8 * stride]};
  }

  void store(float *to, unsigned stride) const {
    to[0] = x, to[stride] = y, to[2 * stride] = halfLength, to[3 * stride] = halfWidth, to[4 * stride] = cos;
    to[5 * stride] = sin, to[6 * stride] = area, to[7 * stride] = reachX, to[8 * stride] = reachY;
  }
};

static_assert(sizeof(Box<false>) == planesOf(false) * sizeof(float), "a plane for each member");
static_assert(sizeof(Box<true>) == planesOf(true) * sizeof(float), "a plane for each member");

// Divides, rather than comparing against threshold * union, so that it rounds as ONNX Runtime and torchvision do.
inline float iou(const Box<false> &a, const Box<false> &b) {
  const float left = greater(a.x1, b.x1), top = greater(a.y1, b.y1);
  const float width = greater(lesser(a.x2, b.x2), left) - left;
  const float height = greater(lesser(a.y2, b.y2), top) - top;
  const float intersection = width * height;
  return intersection / (a.area + b.area - intersection);
}

// The length that two intervals share, from the distance between their centres and their half lengths.
inline float sharedLength(float distance, float a, float b) {
  return greater(lesser(a + b - std::fabs(distance), 2.0f * lesser(a, b)), 0.0f);
}

// False only if the IoU is not above `threshold`. It has no branch, and spares nearly all pairs the work of `iou`.
inline bool mayExceed(const Box<true> &a, const Box<true> &b, float threshold) {
  const float upright = sharedLength(b.x - a.x, a.reachX, b.reachX) * sharedLength(b.y - a.y, a.reachY, b.reachY);
  const float most = lesser(upright, 1.001f * lesser(a.area, b.area));
  return most > threshold * (a.area + b.area - most);
}

// The mean of y clamped to [-limit, limit], as y runs evenly from y0 to y1.
inline float meanClamped(float y0, float y1, float limit) {
  const float low = lesser(y0, y1), high = greater(y0, y1), span = greater(high - low, FLT_MIN);
  const float below = lesser(greater(-limit - low, 0.0f), span) / span;
  const float above = lesser(greater(high - limit, 0.0f), span) / span;
  return (above - below) * limit + (1.0f - above - below) * 0.5f * (clamp(low, limit) + clamp(high, limit));
}

// In the frame of `a`, clamping the outline of `b` to `a` leaves a path around their intersection, whose area Green's
// theorem gives. That is continuous in every input, so parallel and touching edges need no special case.
inline float sharedArea(const Box<true> &a, const Box<true> &b) {
  const float dx = b.x - a.x, dy = b.y - a.y, x = dx * a.cos + dy * a.sin, y = dy * a.cos - dx * a.sin;
  const float cos = b.cos * a.cos + b.sin * a.sin, sin = b.sin * a.cos - b.cos * a.sin;
  const float along = std::fabs(cos), across = std::fabs(sin);
  // Boxes with a line between them get exactly 0, where the sum would leave rounding that a threshold of 0 sees.
  if (std::fabs(x) >= a.halfLength + b.halfLength * along + b.halfWidth * across ||
      std::fabs(y) >= a.halfWidth + b.halfLength * across + b.halfWidth * along ||
      std::fabs(dx * b.cos + dy * b.sin) >= b.halfLength + a.halfLength * along + a.halfWidth * across ||
      std::fabs(dy * b.cos - dx * b.sin) >= b.halfWidth + a.halfLength * across + a.halfWidth * along)
    return 0.0f;
  const float ux = b.halfLength * cos, uy = b.halfLength * sin, vx = -b.halfWidth * sin, vy = b.halfWidth * cos;
  const float xs[] = {x + ux + vx, x + ux - vx, x - ux - vx, x - ux + vx, x + ux + vx}; // clockwise
  const float ys[] = {y + uy + vy, y + uy - vy, y - uy - vy, y - uy + vy, y + uy + vy};
  float area = 0.0f;
  for (unsigned side = 0; side < 4; ++side) {
    const float enter = clamp(xs[side], a.halfLength), leave = clamp(xs[side + 1], a.halfLength);
    if (enter != leave) {
      const float run = xs[side + 1] - xs[side], rise = ys[side + 1] - ys[side];
      area += (leave - enter) * meanClamped(ys[side] + (enter - xs[side]) / run * rise,
                                            ys[side] + (leave - xs[side]) / run * rise, a.halfWidth);
    }
  }
  return area;
}

// Its rounding depends on the order, so every caller gives the box with the better score first.
inline float iou(const Box<true> &better, const Box<true> &worse) {
  if (!mayExceed(better, worse, 0.0f))
    return 0.0f;
  const float intersection = lesser(greater(sharedArea(better, worse), 0.0f), lesser(better.area, worse.area));
  return lesser(intersection / (better.area + worse.area - intersection), 1.0f);
}

} // namespace nms

// Instantiates a vertex for each type and kind of box.
#define NMS_FOR_EACH_BOX(Name)                                                                                         \
  template class Name<float, false>;                                                                                   \
  template class Name<float, true>;                                                                                    \
  template class Name<half, false>;                                                                                    \
  template class Name<half, true>
