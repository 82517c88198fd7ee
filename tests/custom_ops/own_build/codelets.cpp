#include <ipu_vector_math>
#include <poplar/Vertex.hpp>

// log(1 + exp(x)), two elements at a time.
struct Softplus : poplar::Vertex {
  poplar::InOut<poplar::Vector<float, poplar::VectorLayout::SPAN, 8>> x;

  bool compute() {
    auto *pairs = reinterpret_cast<float2 *>(&x[0]);
    for (unsigned i = 0; i < x.size() / 2; ++i)
      pairs[i] = float2_log(ipu::exp(pairs[i]) + 1.0f);
    return true;
  }
};

struct Pick : poplar::Vertex {
  poplar::Input<poplar::Vector<float>> x;
  poplar::Output<float> y;
  unsigned index;

  void compute() { *y = x[index]; }
};
