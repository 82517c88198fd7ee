"""The `IPU` package of Graphcore's PopART Faster R-CNN example (graphcore/examples v3.1.0), on the simulator.

Each module has the names, arguments and meanings of the example's module of that name. They are not `ipu.builder`'s.

The modules are `basic_func`, `combined_func`, `customized_ops`, `gcop`, `gc_session`, `ipu_tensor` and `_globals`, each
also as `IPU.NAME`.

- There is one builder and one set of options for the process.
- `/` truncates integers, unless both are constants.
- A Python float is rounded to float16, even beside a float32 tensor. A scalar constant has the shape [1] in the graph.
- `argmax`, `reducemax` and `reducemin` work on axis 0 by default. `max` and `min` take a list, and constants alone give
  one number.
- `batch_norm` without `train` uses an epsilon of 1e-6, whatever is given.
- `nms` is our op, and `roi_align` is `ipu.builder.roi_align`, which differs only for boxes that leave the map.
"""
