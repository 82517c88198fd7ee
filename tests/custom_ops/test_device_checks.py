"""Each device check, against an op that is broken on purpose (faults/)."""

from pathlib import Path

import numpy as np
import pytest

import ipu
from ipu import custom_ops

X = np.float32([1, 2, 3, 4])
VERTEX = "on tile 1 in compute set 'work'"

ALWAYS = {
    "unmapped tensor": "element 3 of tensor 'result' is not mapped to a tile",
    "unmapped vertex": "vertex Twice in compute set 'work' is not mapped to a tile",
    "unconnected field": f"field 'out' of vertex Twice {VERTEX} is not connected",
    "Scales": f"field 'scale' of vertex Scales {VERTEX} is const and has no value",
    "unknown field": f"vertex Twice {VERTEX} has no field 'input'. Its fields: in, out",
    "Thrice": "there is no vertex class Thrice.* The codelets have: .*Twice, .*WritesInput",
    "no codelets": "vertex Twice is added before .*addCodelets",
    "wrong type": "field 'in' of vertex Twice.* holds float, but tensor 'input 0' is int",
    "wrong rank": r"field 'in' of vertex Twice.* takes a vector, but tensor 'input 0' has shape \[2, 2\]",
    "no such tile": "Twice is mapped to tile 1472, but there are 1472 tiles",
    "overfull tile": "tile 2 needs 638980 bytes, but has 638976. Tensor 'table' has 638980 bytes there",
    "overfull exchange": "tile 1 needs 6800.. bytes, but has 638976.* 'work' brings in 680000 more, for vertex Twice",
    "two writers": "element 2 of tensor 'result' is written by both field 'out' of vertex Twice on tile 1 .* tile 2",
    "writes a constant": f"field 'out' of vertex Twice {VERTEX} writes to tensor 'ones', which is a constant",
    "no output": "does not call setOutTensor for output 0",
    "wrong output": r"output 0 is FLOAT \[4\] in setup\(\), but grow\(\) gives tensor 'result', float \[3\]",
    "wrong inference": r"output 0 is FLOAT \[4\] in setup\(\), but INT32 \[4\] in the shape inference",
    "Stops": f"vertex Stops {VERTEX} returned false",
}
COSTLY = {
    "WritesInput": rf"field 'in' of vertex WritesInput {VERTEX} \(tensor 'input 0'\) is an Input, and the vertex wrote",
    "undeclared write": "vertex Twice .* writes to tensor 'input 0', which is an input that Op::modifies does not",
    "ReadsOutput": rf"vertex ReadsOutput {VERTEX} \(tensor 'result'\) depends on what an Output held before",
    "SkipsOutput": "element 0 of field 'out' of vertex SkipsOutput .* leaves part of one unwritten",
    "vertex order": r"vertex Twice on tile 2 .* \(tensor 'result'\) depends on the order in which vertices run",
    "WorkersClash": r"vertex WorkersClash .* \(tensor 'result'\) depends on the order in which workers run",
    "ReadsPastEnd": r"field 'in' of vertex ReadsPastEnd .* \(tensor 'input 0'\) has 4 elements, and is indexed at 4",
}


@pytest.fixture(scope="module", autouse=True)
def faults():
    custom_ops.load(Path(__file__).parent / "faults")


def run(fault, **options):
    return custom_ops.HostOp("test", "Faulty", {"fault": fault}, [(X.shape, X.dtype)], **options).run([X])[0]


@pytest.mark.parametrize("fault", ["none", "full tile", "declared write"])
def test_a_sound_op_passes(fault):
    assert run(fault, checks=True).tolist() == [2, 4, 6, 8]
    assert X.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("fault", ALWAYS)
def test_always_caught(fault):
    with pytest.raises(ipu.Error, match=f"^test.Faulty: .*{ALWAYS[fault]}"):
        run(fault, checks=False)


@pytest.mark.parametrize("fault", COSTLY)
def test_caught_by_the_costly_checks(fault):
    run(fault, checks=False)
    with pytest.raises(ipu.Error, match=COSTLY[fault]):
        run(fault, checks=True)


def test_the_environment_turns_the_costly_checks_on(monkeypatch):
    monkeypatch.setenv("IPU_CHECK_OPS", "0")
    run("WorkersClash")
    monkeypatch.setenv("IPU_CHECK_OPS", "1")
    with pytest.raises(ipu.Error, match="order in which workers run"):
        run("WorkersClash")
