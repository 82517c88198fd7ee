"""The `IPU` package of Graphcore's PopART Faster R-CNN example (graphcore/examples v3.1.0), on the simulator.

Each module has the names, arguments and meanings of the example's module of that name. They are not `ipu.builder`'s.
"""
