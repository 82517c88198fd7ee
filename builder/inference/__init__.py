"""The shapes and dtypes of one node's outputs, as PopART gives them."""

from ipu.builder.inference.core import UnknownShape as UnknownShape
from ipu.builder.inference.core import broadcast_shapes as broadcast_shapes
from ipu.builder.inference.core import infer as infer
from ipu.builder.inference.core import normalize_axis as normalize_axis
from ipu.builder.inference.core import resolve_shape as resolve_shape
from ipu.builder.inference.graphcore_rules import scatter_index_shape as scatter_index_shape
from ipu.builder.inference.onnx_rules import resize_scales as resize_scales
from ipu.builder.inference.onnx_rules import transposed_pads as transposed_pads
