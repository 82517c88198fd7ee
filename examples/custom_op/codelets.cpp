#include <poplar/HalfFloat.hpp>
#include <poplar/Vertex.hpp>

// The area of each box, or 0 if it is inside out. Areas are float even for half boxes, which 256 x 256 overflows.
template <class T> class BoxArea : public poplar::Vertex {
public:
  BoxArea();
  poplar::Input<poplar::Vector<T>> boxes; // [n, 4] as (x1, y1, x2, y2)
  poplar::Output<poplar::Vector<float>> areas;
  const float offset;

  bool compute() {
    for (unsigned i = 0; i < areas.size(); ++i) {
      const float width = float(boxes[4 * i + 2]) - float(boxes[4 * i]) + offset;
      const float height = float(boxes[4 * i + 3]) - float(boxes[4 * i + 1]) + offset;
      areas[i] = width > 0.0f && height > 0.0f ? width * height : 0.0f;
    }
    return true;
  }
};

template class BoxArea<float>;
template class BoxArea<half>;
