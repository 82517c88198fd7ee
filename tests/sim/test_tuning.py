"""The simulator refuses the memory settings that PopART does."""

import numpy as np
import pytest

from ipu.sim import popart


def train(mark=lambda builder, y: None, **options):
    builder, given = popart.Builder(), popart.SessionOptions()
    x = builder.addInputTensor("FLOAT", [2, 4])
    y = builder.aiOnnx.matmul([x, builder.addInitializedInputTensor(np.ones((4, 6), "f"))])
    mark(builder, y)
    loss = builder.aiGraphcore.l1loss([y], 1.0)
    for name, value in options.items():
        setattr(given, name, value)
    device, flow = popart.DeviceManager().createCpuDevice(), popart.DataFlow(1, [loss])
    arguments = {"loss": loss, "optimizer": popart.ConstSGD(0.1), "userOptions": given}
    return popart.TrainingSession(builder.getModelProto(), flow, deviceInfo=device, **arguments)


@pytest.mark.parametrize(("mode", "size"), [("input_channels", 2), ("reducing_dim", 4), ("output_channels", 6)])
def test_a_serialised_dimension_must_divide(mode, size):
    train(lambda builder, y: builder.setSerializeMatMul({y}, mode, size))
    with pytest.raises(popart.popart_exception, match=f"{size}, must be divisible by factor 5"):
        train(lambda builder, y: builder.setSerializeMatMul({y}, mode, 5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mark": lambda builder, y: builder.setPartialsType(y, "float16")}, "'float' and 'half'"),
        ({"mark": lambda builder, y: builder.addNodeAttribute("__available_memory", 1, {y})}, "must be a float"),
        ({"partialsTypeMatMuls": "fp16"}, "'float' and 'half'"),
        ({"convolutionOptions": {"partialsType": "quarter"}}, "'float' and 'half'"),
        ({"autoRecomputation": popart.RecomputationType.Pipeline}, "needs enablePipelining"),
        (
            {
                "mark": popart.Builder.recomputeOutputInBackwardPass,
                "autoRecomputation": popart.RecomputationType.Standard,
            },
            "mixture of auto and manual",
        ),
    ],
)
def test_refusals(options, message):
    with pytest.raises(popart.popart_exception, match=message):
        train(**options)


def test_an_unknown_mode_is_refused_by_the_builder():
    with pytest.raises(Exception, match="Unsupported mat mul serialization mode 'rows'"):
        train(lambda builder, y: builder.setSerializeMatMul({y}, "rows", 2))
