"""Patterns: PopART's graph rewrites, by name (willow/src/patterns).

Slice2SliceSubsample admits more models, and SoftmaxGradDirect changes a gradient. The others change no result here.
A loaded C++ library may add its own, which libraries.py applies.
"""

from __future__ import annotations

from typing import Iterable

from ipu.builder.enums import Enum
from ipu.custom_ops.patterns import loaded
from ipu.engine.errors import require
from ipu.sim.popart.settings import Closed

_MANDATORY = (
    "AbsGradOp AllReduceToIdentity Atan2Arg0GradOp Atan2Arg1GradOp ConvDataGrad ConvFlipWeightsGradOp ConvTranspose "
    "CosGradOp CoshOp DivArg0GradOp DivArg1GradOp ExpGradOp Expm1GradOp FmodArg0GradOp Log1pGradOp LogGradOp "
    "LoopScanOut MatMulLhsGradOp MatMulOp MatMulRhsGradOp MulArgGradOp PowArg0GradOp PowArg1GradOp "
    "RandomNormalLikeOpPattern RandomUniformLikeOpPattern ReciprocalGradOp ScanToLoop SinGradOp SqrtGradOp "
    "SubtractArg1GradOp ZerosLikeOpPattern"
).split()
_OPTIONAL = (
    "ConvFlipWeightsDoubleFlip DecomposeBinaryConstScalar ExpandCast InPlace InitAccumulate LambSerialisedWeight "
    "NegativeOneScale NlllWithSoftmaxGradDirect OpToIdentity PackedDataBlock PadSum PostNRepl PreUniRepl "
    "RemoveUnnecessaryLossGradCast SoftmaxGradDirect SplitGradOpToConcat SplitOp SumToAdd "
    "TransposeToIdentityOrReshapePattern UpsampleToResize ViewSimplifyPattern"
).split()
_ON_REQUEST = (
    "LSTMOp Slice2SliceSubsample SplitGather TiedGather TiedGatherAccumulate UpdateInplacePrioritiesForIpu".split()
)


class PatternsLevel(Enum):
    NoPatterns, Minimal, Default, All = range(4)


_LEVELS = dict(zip(PatternsLevel, ([], _MANDATORY, _MANDATORY + _OPTIONAL, _MANDATORY + _OPTIONAL + _ON_REQUEST)))


def _at(level: PatternsLevel) -> list[str]:
    """Those of the libraries that are loaded by now, too."""
    own = (
        x.name
        for x in loaded()
        if {PatternsLevel.Minimal: x.mandatory, PatternsLevel.Default: x.by_default, PatternsLevel.All: True}.get(level)
    )
    return [*_LEVELS[level], *own]


def _known(name: str) -> str:
    require(
        name in _LEVELS[PatternsLevel.All] or name in _at(PatternsLevel.All),
        f"Unknown pattern {name}. It is not one of PopART's own, and no loaded library has it.",
    )
    return name


def _switch(name: str) -> property:
    return property(lambda self: self.isPatternEnabled(name), lambda self, on: self.enablePattern(name, on))


class Patterns(Closed):
    _asserts, _enabled = True, frozenset(_LEVELS[PatternsLevel.Default])

    def __init__(
        self, level: PatternsLevel | Iterable[str] = PatternsLevel.Default, *, patterns: Iterable[str] | None = None
    ) -> None:
        given = level if patterns is None else patterns
        self._enabled = frozenset(_at(given) if isinstance(given, PatternsLevel) else map(_known, given))

    def enablePattern(self, name: str, enabled: bool) -> Patterns:
        require(
            enabled or name not in _at(PatternsLevel.Minimal), f"Pattern '{name}' is mandatory and cannot be disabled"
        )
        self._enabled = self._enabled | {_known(name)} if enabled else self._enabled - {_known(name)}
        return self

    def isPatternEnabled(self, name: str) -> bool:
        return _known(name) in self._enabled

    def enableRuntimeAsserts(self, enabled: bool) -> Patterns:
        self._asserts = enabled
        return self

    def check(self) -> None:
        for name in _at(PatternsLevel.Minimal) if self._asserts else ():
            require(name in self._enabled, f"Pattern '{name}' must be enabled")

    InPlace, OpToIdentity = _switch("InPlace"), _switch("OpToIdentity")
    PreUniRepl, PostNRepl = _switch("PreUniRepl"), _switch("PostNRepl")
    SoftMaxGradDirect, NlllWithSoftMaxGradDirect = _switch("SoftmaxGradDirect"), _switch("NlllWithSoftmaxGradDirect")
    SubtractArg1GradOp, MulArgGradOp = _switch("SubtractArg1GradOp"), _switch("MulArgGradOp")
    MatMulOp = _switch("MatMulOp")
    MatMulLhsGradOp, MatMulRhsGradOp = _switch("MatMulLhsGradOp"), _switch("MatMulRhsGradOp")
