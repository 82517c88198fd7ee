"""Custom ops: our NMS, the compile step for anyone's op, and the host stand-in that runs them.

The stand-in has this much of the SDK. The headers in `custom_ops/host` are the full list.

- Codelets: `Vertex`, `MultiVertex`; `Input`, `Output` and `InOut` of a scalar or `Vector`, and Vectors of those; state;
  `half`, short vectors such as `half4`, and `<ipu_vector_math>`.
- `Graph`: variables, constants, `clone`, tile mappings, compute sets, vertices, `setInitialValue`, `setPerfEstimate`,
  `registerPerfEstimator`.
- `Tensor`: indexing, `slice`, `slices`, `reshape`, `flatten`, `expand`, `squeeze`, `dimShuffle`, `dimRoll`,
  `transpose`, `broadcast`, `reinterpret`, `concat`.
- Programs: `Sequence`, `Execute`, `Copy`, `Repeat`, `RepeatWhileTrue`, `If`, `WriteUndef`.
- popops: `map` and the named element-wise ops, `cast`, `fill`, `zero`, `scaledAddTo`, `reduce`, `gather`, `scatter`,
  the dynamic and multi slices and updates, `sort`, `topKWithPermutation`.
- popnn: non-linearities and their gradients, softmax, `logSoftmax`, `calcLoss`, `calcAccuracy`, `argMax`, `argMin`.
- poplin: `matMul`, `matMulGrouped`, `matMulAcc`.
- poputil: `templateVertex`, `mapTensorLinearly`, `duplicate`, `splitRegionsBetweenWorkers`.
- PopART: `Op`, `Opx`, `PopOpx`, their creators, attributes, shape inference, gradient ops, patterns, and logging at
  `POPART_LOG_LEVEL`.

A library's `PreAliasPattern`s are turned on and off through `popart.Patterns`, and are applied until none matches. They
see the forward graph and one update op for each variable, but not the backward pass. A pattern may:

- read the graph and its weights, reconnect and erase ops, and add variables and constants;
- add `Clip` or `Identity` to the model, or to the gradient that `SGD0VarUpdate` reads, which is summed over
  micro-batches and replicas and has the loss scale in it;
- add `Accumulate` in `AccumulateOuterFragment`, as a moving average of a weight does. It runs once a step and reads the
  weight before its update, an order that PopART leaves to its scheduler;
- set priorities, which change no result.

Any other change refuses the session, and names the pattern.
"""

from ipu.custom_ops.host_op import HostOp, estimate, infer  # noqa: F401
from ipu.custom_ops.library import Library, build, folder_of, has, load, source_files  # noqa: F401

# The other names are for the builder, the planner and bundles.
__all__ = ["HostOp", "Library", "build", "load"]
