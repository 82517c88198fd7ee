"""Small ONNX models written as text, and the two ways to run one."""

import re

import numpy as np
import onnx
import onnxruntime

import ipu

_NAMED = re.compile(r"^ *\[(\w+)\] (\w+)", re.MULTILINE)  # `[name] output = ...`, which the older parser lacks


def parse(text, opset=18, domains=(), **weights):
    """A model from ONNX's text syntax, with `weights` as initializers."""
    imports = ", ".join([f'"": {opset}', *(f'"{domain}": 1' for domain in domains)])
    names, text = {output: name for name, output in _NAMED.findall(text)}, _NAMED.sub(r"\2", text)
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")
    for node in (node for node in model.graph.node if node.output[0] in names):
        node.name = names[node.output[0]]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    return model


def one_node(op, feeds, constants=(), opset=18, outputs=1, **attrs):
    """A model of one node, which takes the arrays in `feeds` and then `constants`, where None is left out."""
    weights = {f"c{index}": value for index, value in enumerate(constants) if value is not None}
    names = [*feeds, *("" if value is None else f"c{index}" for index, value in enumerate(constants))]
    results = [f"y{index}" for index in range(outputs)]
    make = onnx.helper
    graph = make.make_graph(
        [make.make_node(op, names, results, name="node", **attrs)],
        "g",
        [make.make_tensor_value_info(k, make.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in results],
        [onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()],
    )
    return make.make_model(graph, ir_version=10, opset_imports=[make.make_opsetid("", opset)])


def run_original(model, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options)
    return dict(zip((value.name for value in session.get_outputs()), session.run(None, feeds)))


def run_imported(model, feeds, **options):
    with ipu.Session(ipu.compile(model, **options), device="sim") as session:
        return dict(session.run(feeds))


def assert_same(actual, expected, rtol=1e-4, atol=1e-5):
    """Equal names, shapes and values, and dtypes that are equal but for 64 bits becoming 32."""
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        wanted = np.asarray(wanted)
        assert (actual[name].shape, actual[name].dtype.name) == (wanted.shape, wanted.dtype.name.replace("64", "32"))
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(actual[name], wanted, rtol=rtol, atol=atol, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], wanted, err_msg=name)


def assert_imports_faithfully(model, feeds, **tolerances):
    assert_same(run_imported(model, feeds), run_original(model, feeds), **tolerances)
