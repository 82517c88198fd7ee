"""Sessions that take turns on a device, whose variables PopART does not restore by itself."""

import numpy as np
import pytest

import ipu
from ipu import builder as bF
from ipu.runtime import Device
from ipu.sim import popart


def counter(step):
    with bF.Graph() as graph:
        total = bF.variable(np.float32(0), "total")
        return graph, bF.assign(total, total + step)


def test_assigned_variables_outlast_the_other_sessions_turn():
    with Device("sim") as device:
        ones, tens = (ipu.Session(*counter(step), device=device) for step in (1, 10))
        assert [session.run() for session in (ones, tens, ones, tens, tens, ones)] == [1, 10, 2, 20, 30, 3]
        assert (tens.weights(), ones.weights()) == ({"total": 30}, {"total": 3})


def test_with_one_size_only_the_ipus_in_use_are_attached():
    with Device("sim", one_size=True) as device:
        ones = ipu.Session(*counter(1), device=device)
        assert ones.run() == 1
        with bF.Graph() as graph:
            y = -bF.placeholder("float32", [], "x")
        wide = ipu.Session(graph, y, replicas=2, device=device)
        for session, feeds, result, attached in [(wide, {"x": 3}, -3, 2), (ones, {}, 2, 1), (wide, {"x": 4}, -4, 2)]:
            assert session.run(feeds) == result
            assert [total for total, held in device._held.items() if held.isAttached] == [attached]


@pytest.mark.parametrize("optimizer", [bF.optimizers.Adam(lambda step: 0.1 / (1 + step)), bF.optimizers.EGDD(0.1, 0.9)])
def test_training_goes_on_after_an_evaluation(optimizer):
    with bF.Graph() as graph:
        loss = bF.sum(bF.square(bF.variable([1.0, -2.0], "w")))

    def train(evaluate):
        with Device("sim") as device:
            session = ipu.Session(graph, loss, loss=loss, optimizer=optimizer, device=device)
            for _ in range(3):
                session.run()
                if evaluate:
                    assert ipu.Session(graph, loss, device=device).run() == 5
            return session.state()

    np.testing.assert_equal(train(True), train(False))


def popart_session(device, constant):
    graph, total = counter(1)
    options = popart.SessionOptions()
    options.constantWeights = constant
    flow = popart.DataFlow(1, [total.name])
    session = popart.InferenceSession(graph.builder.getModelProto(), flow, device, userOptions=options)
    session.prepareDevice()
    session.weightsFromHost()
    return session


def test_the_simulator_refuses_to_read_variables_that_popart_would_not_have():
    device = popart.DeviceManager().acquireAvailableDevice()
    first, second = popart_session(device, False), popart_session(device, True)
    with pytest.raises(popart.popart_exception, match="constantWeights=False"):
        second.readWeights(popart.PyWeightsIO({"total": np.empty((), np.float32)}))
    with pytest.raises(popart.popart_exception, match="Another session has used the device"):
        first.weightsToHost()
