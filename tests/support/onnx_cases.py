"""ONNX's own node tests, made ready for an IPU and sorted by whether they are in scope."""

import functools
import warnings

import numpy as np
import onnx

from support.onnx_models import assert_same, run_imported

MAIN_DTYPES = {"float32", "float16", "int32", "int64", "bool"}
OTHER_DTYPES = {"float64", "int8", "int16", "uint8", "uint16", "uint32", "uint64"}
# Optimizers, random draws, which have no expected value, and classical machine learning.
NOT_INFERENCE = ("Adagrad", "Adam", "Momentum", "Bernoulli", "TfIdfVectorizer", "ImageDecoder")
# Cases whose expected values ONNX itself corrected after 1.17, the last release for Python 3.8.
CORRECTED_LATER = (
    "maxunpool_export_with_output_shape",
    "qlinearmatmul_2D_int8",
    "qlinearmatmul_3D_int8",
    "resize_downsample_scales_cubic_align_corners",
    "resize_downsample_scales_linear_align_corners",
)
# Its float64 input is nearer to -1 than any float32, so narrowing loses it.
NEEDS_FLOAT64 = ("log1p_near_negative_one_float64",)
# By op, the positions of inputs that decide a shape or that PopART needs while it compiles.
CONSTANT_INPUTS = {
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow", "ConstantOfShape"), (0,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Compress", "CumProd", "CumSum", "Expand", "OneHot"), (1,)),
    **dict.fromkeys(("Reshape", "Split", "Squeeze", "Tile", "TopK", "Unsqueeze", "Upsample"), (1,)),
    **dict.fromkeys(("LogCumSumExp", "SplitToSequence", "Unpack"), (1,)),
    **dict.fromkeys(("Col2Im", "DFT", "Dropout"), (1, 2)),
    **dict.fromkeys(("Pad", "STFT"), (1, 3)),
    "Loop": (0, 1),
    "MaxUnpool": (2,),
    "MelWeightMatrix": range(5),
    "NonMaxSuppression": (2, 3, 4),
    "Range": range(3),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


class Case:
    def __init__(self, case, original):
        self.name, self.source = case.name[len("test_") :], case
        self.node = original.model.graph.node[0]  # a case named `_expanded` holds this node's function body
        self.inputs, self.outputs = ([_array(value) for value in values] for values in case.data_sets[0])
        declared = [value.type.tensor_type.elem_type for value in (*case.model.graph.input, *case.model.graph.output)]
        self.dtypes = {onnx.TensorProto.DataType.Name(code).lower() for code in declared}
        self.dtypes = {{"float": "float32", "double": "float64"}.get(name, name) for name in self.dtypes}

    @property
    def is_inference(self):
        training = self.name.startswith("training_")
        return not training and self.node.op_type not in NOT_INFERENCE and self.node.domain != "ai.onnx.ml"

    def check(self):
        """Import and run the case. Raises ipu.Error if it is refused, and AssertionError for a wrong value."""
        model = onnx.ModelProto.FromString(self.source.model.SerializeToString())
        feeds = {value.name: np.asarray(array) for value, array in zip(model.graph.input, self.inputs)}
        op = self.node.op_type
        positions = (1,) if op.startswith("Reduce") else CONSTANT_INPUTS.get(op, ())
        for name in {name for index, name in enumerate(self.node.input) if index in positions} & set(feeds):
            model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(name), name))
        actual = run_imported(model, feeds, shapes={name: array.shape for name, array in feeds.items()})
        if op == "NonMaxSuppression":
            ((name, rows),), count = actual.items(), len(self.outputs[0])
            assert (rows[count:] == -1).all()
            actual = {name: rows[:count]}
        expected = dict(zip((value.name for value in model.graph.output), self.outputs))
        assert_same(actual, expected, *self.tolerances)

    @property
    def tolerances(self):
        """The case's own, but no less than rounding needs: in float16, 1e-3 is a single step."""
        least = (2e-3, 1e-4) if "float16" in self.dtypes else (0, 1e-6)
        return np.maximum((self.source.rtol, self.source.atol), least)


@functools.lru_cache(maxsize=None)
def all_cases():
    """Every case of an inference op whose inputs and outputs are tensors of a type that an IPU holds or narrows."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = {case.name: case for case in collect_testcases(None)}
    cases = (Case(case, found.get(name.split("_expanded")[0], case)) for name, case in found.items())
    left_out = NEEDS_FLOAT64 + (CORRECTED_LATER if onnx.__version__.startswith("1.17.") else ())
    usable = (case for case in cases if case.is_inference and case.dtypes <= MAIN_DTYPES | OTHER_DTYPES)
    return [case for case in usable if not case.name.startswith(left_out)]
