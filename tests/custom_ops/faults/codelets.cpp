// Vertices with deliberate faults, and one without.
#include <poplar/Vertex.hpp>

using namespace poplar;

#define VERTEX(Name, body)                                                                                             \
  struct Name : Vertex {                                                                                               \
    Input<Vector<float>> in;                                                                                           \
    Output<Vector<float>> out;                                                                                         \
    bool compute() {                                                                                                   \
      for (unsigned i = 0; i < out.size(); ++i)                                                                        \
        body;                                                                                                          \
      return true;                                                                                                     \
    }                                                                                                                  \
  };

VERTEX(Twice, out[i] = 2 * in[i])
VERTEX(WritesInput, out[i] = const_cast<float &>(in[i]) *= 2)
VERTEX(ReadsOutput, out[i] += in[i])
VERTEX(SkipsOutput, if (i > 0) out[i] = in[i])
VERTEX(ReadsPastEnd, out[i] = in[i + 1])
VERTEX(Stops, return false)

struct WorkersClash : MultiVertex {
  Input<Vector<float>> in;
  Output<Vector<float>> out;
  void compute(unsigned worker) {
    for (unsigned i = 0; i < out.size(); ++i)
      out[i] = in[i] + worker;
  }
};

struct Scales : Twice {
  Scales();
  const float scale;
};
