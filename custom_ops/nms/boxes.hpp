// Arithmetic on boxes and bits, for the codelets.
#pragma once

#include "layout.hpp"

namespace nms {

inline float lesser(float a, float b) { return a < b ? a : b; }
inline float greater(float a, float b) { return a > b ? a : b; }

// Always float: a 256 x 256 box already overflows half.
struct Box {
  float x1, y1, x2, y2, area;
};

template <class T> bool hasNaN(const T *corners) {
  const float a = corners[0], b = corners[1], c = corners[2], d = corners[3];
  return (a != a) | (b != b) | (c != c) | (d != d);
}

// Takes corners in either order. A box without area intersects nothing, so its IoU is 0 whatever area it is
// given; giving it 1 keeps 0 / 0 from trapping when floating-point checks are on.
template <class T> Box boxOf(const T *corners) {
  const float a = corners[0], b = corners[1], c = corners[2], d = corners[3];
  const float x1 = lesser(a, c), y1 = lesser(b, d), x2 = greater(a, c), y2 = greater(b, d);
  const float area = (x2 - x1) * (y2 - y1);
  return {x1, y1, x2, y2, area > 0.0f ? area : 1.0f};
}

inline Box loadBox(const float *from, unsigned stride) {
  return {from[kX1 * stride], from[kY1 * stride], from[kX2 * stride], from[kY2 * stride], from[kArea * stride]};
}

inline void storeBox(const Box &box, float *to, unsigned stride) {
  to[kX1 * stride] = box.x1;
  to[kY1 * stride] = box.y1;
  to[kX2 * stride] = box.x2;
  to[kY2 * stride] = box.y2;
  to[kArea * stride] = box.area;
}

// Divides, rather than comparing against threshold * union, so that it rounds as ONNX Runtime and torchvision do.
inline float iou(const Box &a, const Box &b) {
  const float left = greater(a.x1, b.x1), top = greater(a.y1, b.y1);
  const float width = greater(lesser(a.x2, b.x2), left) - left;
  const float height = greater(lesser(a.y2, b.y2), top) - top;
  const float intersection = width * height;
  return intersection / (a.area + b.area - intersection);
}

inline unsigned countBits(unsigned word) { return __builtin_popcount(word); }
inline unsigned lowestBit(unsigned word) { return __builtin_ctz(word); }

} // namespace nms
