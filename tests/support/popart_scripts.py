"""The usual steps of a PopART script, for tests of the simulator."""

import numpy as np

from ipu.sim import popart


def builder(opset=11):
    return popart.Builder(opsets={"ai.onnx": opset, "ai.graphcore": 1})


def options(**values):
    settings = popart.SessionOptions()
    for name, value in values.items():
        setattr(settings, name, value)
    return settings


def session(b, anchors, batches=1, ipus=1, patterns=None, **values):
    device = popart.DeviceManager().acquireAvailableDevice(ipus)
    flow = popart.DataFlow(batches, anchors)
    made = popart.InferenceSession(b.getModelProto(), flow, device, patterns=patterns, userOptions=options(**values))
    made.prepareDevice()
    made.weightsFromHost()
    return made


def run(made, inputs):
    anchors = made.initAnchorArrays()
    made.run(popart.PyStepIO(inputs, anchors))
    return anchors


def apply(build, *arrays, opset=11, **values):
    """The result of `build(builder, *input ids)` on `arrays`."""
    b = builder(opset)
    ids = [b.addInputTensor(popart.TensorInfo(array)) for array in arrays]
    output = build(b, *ids)
    return run(session(b, [output], **values), dict(zip(ids, arrays)))[output]


def longs(b, *values):
    return b.aiOnnx.constant(np.array(values, np.int64))
