// Every kind of field, declared in the ways that people write them.
#include <poplar/Vertex.hpp>

namespace tour {
inline namespace fields {

using poplar::InOut;
using poplar::Input;
using poplar::Output;
using poplar::Vector;
constexpr auto ONE_PTR = poplar::VectorLayout::ONE_PTR;

// out = bias + the weighted sum of the rows, times N if Scaled. `calls` persists from run to run.
template <class T, unsigned N, bool Scaled = true>
class [[poplar::constraint("elem(*out) != elem(*bias)")]] Mix final : public poplar::Vertex {
  static constexpr unsigned kFactor = Scaled ? N : 1;
  Vector<Input<Vector<T, ONE_PTR, 8>>> rows;
  Vector<float> weights;
  Input<T> bias, unused;
  Output<Vector<T>> out;
  unsigned calls = 0, spare{0};

  float weight(unsigned row) const { return weights[row] * kFactor; }

public:
  void compute() {
    for (unsigned i = 0; i < out.size(); ++i) {
      float sum = *bias + calls;
      for (unsigned row = 0; row < rows.size(); ++row)
        sum += weight(row) * rows[row][i];
      out[i] = sum;
    }
    ++calls;
  }
};

#define INSTANTIATE(T) template class Mix<T, 2, true>;
INSTANTIATE(float)

} // namespace fields
} // namespace tour

// One step of the Collatz sequence.
struct Collatz : poplar::Vertex {
  poplar::InOut<int> value;
  poplar::InOut<int> steps;
  poplar::Output<bool> going;
  bool compute() {
    *value = value % 2 ? 3 * value + 1 : value / 2;
    *steps += 1;
    *going = value != 1;
    return true;
  }
};
