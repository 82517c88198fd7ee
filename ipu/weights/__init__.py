"""Reading weights without torch: safetensors, .pth files and the model hub."""

from ipu.weights.loading import load_weights, open_weights

__all__ = ["load_weights", "open_weights"]
