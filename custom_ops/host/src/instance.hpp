// Does for one op what a PopART session does for a model.
#pragma once

#include "engine.hpp"

#include <popart/op.hpp>
#include <popart/popx/devicex.hpp>

namespace ipu_host {

popart::DataType dataTypeOf(const std::string &numpy);
const char *numpyName(popart::DataType type);
popart::DataType deviceDataTypeOf(const std::string &numpy); // Throws unless an IPU has it.

class Instance {
public:
  Instance(const char *domain, const char *type) : opid(domain, type, 1) {}

  // One line for each output: its index, its dtype, then its dimensions.
  std::string setup();
  // The indices of the inputs that it says it overwrites.
  std::string modified() const;
  // Two lines for each gradient op. The first has three numbers for each input: its index, its GradOpInType and the
  // forward op's index. The second has two for each output: its index, and the input whose gradient it is.
  std::string gradients();
  // From now on it is one of those, which is given its inputs and set up in turn.
  void becomeGradient(unsigned which);
  void grow(unsigned tiles, bool checked);
  void run(const char *const *from, char *const *to);
  // The peak bytes on a tile, the steps in the code and the kinds of vertex.
  // Then a line for each step: totals over the last run, and its name.
  std::string profile() const;

  popart::Attributes attributes;
  std::map<int, popart::TensorInfo> inputs;
  std::vector<std::string> codelets; // SessionOptions::customCodelets
  std::unique_ptr<popart::Op> op;

private:
  void requireSameInference() const;
  std::unique_ptr<popart::popx::Devicex> withCodelets(unsigned tiles) const;

  popart::OperatorIdentifier opid;
  std::unique_ptr<popart::Op> forward; // if `op` is a gradient op
  std::unique_ptr<popart::popx::Devicex> device;
  std::unique_ptr<Engine> engine;
  std::vector<Move> moves;
};

// What a function of the C interface returns: the text, or null if the call throws. Valid until the thread's next.
const char *answer(const std::function<std::string()> &call);

} // namespace ipu_host
