"""Running a graph on the CPU, for the simulator and for the compiler's own checks.

Where a kernel's result is not NumPy's or torch's, it is corrected:

- Sums, products and powers of integers are exact, and wrap around, as does the least integer over -1.
- Dividing an integer by zero is an error that names the node, also where `where` discards the result. A branch that is
  not taken does not run.
- Max, min, pools, scatters, Relu and Clip keep NaN. `argmax` and `argmin` find the first, and `topk` takes it for the
  largest value. In an LSTM or a GRU it takes a sample's whole state.
- Through `cumsum`, a linear resize, RoiAlign, GridSample, DeformConv or a dilated transposed convolution, inf reaches
  only the results that give it weight. That is part of the compiled graph, so it holds on an IPU too, and it triples
  RoiAlign's work on a small map or with `sampling_ratio=0`.
- Where Relu, Clip, max or min has a slope of 0, the gradient is 0, even behind an infinite one.

inf still becomes NaN where the arithmetic itself does so, as in a matrix product, a Fourier transform, a cubic resize
and the RoiAlign of the built-in Faster R-CNN. A zero may lose its sign.
"""

from ipu.engine.overflow import OverflowWarning
from ipu.engine.probe import Probe
from ipu.engine.program import STAGE, Engine

__all__ = ["STAGE", "Engine", "OverflowWarning", "Probe"]
