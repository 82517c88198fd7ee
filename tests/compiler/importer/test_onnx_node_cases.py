"""ONNX's own node tests: each passes or is refused as listed here, and none gives a wrong value."""

import pytest

from ipu.compiler.importer.problems import UnsupportedModel
from support.onnx_cases import MAIN_DTYPES, all_cases

# The start of a case's name, to the reason that must be given.
REFUSED = {
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "disagree",
    "bitcast": "no rule lowers it",
    "dequantizepacked": "no rule lowers it",
    "det_": "no rule lowers it",
    "nonzero": "depends on the data",
    "roialign_mode_max": "its mode is 'max'",
    "unique": "depends on the data",
    "unpack_uint32": "does not fit int32",
}


def reason_for(case):
    return next((reason for start, reason in REFUSED.items() if case.name.startswith(start)), None)


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_case(case):
    if reason_for(case):
        with pytest.raises(UnsupportedModel, match=reason_for(case)):
            case.check()
    else:
        case.check()


def test_at_least_95_percent_of_the_cases_on_the_main_dtypes_are_not_refused():
    cases = [case for case in all_cases() if case.dtypes <= MAIN_DTYPES and "_expanded" not in case.name]
    assert len(cases) > 700
    assert sum(not reason_for(case) for case in cases) >= 0.95 * len(cases)
