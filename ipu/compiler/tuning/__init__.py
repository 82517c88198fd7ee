"""Finding the configuration in which a model runs fastest on a pod."""

from ipu.compiler.tuning.candidates import Candidate
from ipu.compiler.tuning.tuner import Tuned, tune

__all__ = ["Candidate", "Tuned", "tune"]
