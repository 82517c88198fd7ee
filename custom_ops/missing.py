"""Reads a compiler's errors for what the host stand-in lacks."""

from __future__ import annotations

import re

# How g++ and clang report a header or a name that the stand-in lacks.
_SDK = r"(?:poplar|popart|popops|poputil|popnn|poplin|poprand|popsparse|popfloat|gcl|snap)"
_MISSING = [
    re.compile(pattern)
    for pattern in (
        rf"error: '?(?P<name>(?:{_SDK}|onnx)/\S+?|ipu\w+\.h|print\.h)(?:: No such file|' file not found)",
        rf"'(?P<name>\w+)' is not a member of '(?P<scope>{_SDK}[\w:]*)'",
        rf"'(?:const )?(?:class|struct) (?P<scope>{_SDK}[\w:]*)' has no member named '(?P<name>\w+)'",
        rf"'(?P<name>\w+)' in namespace '(?P<scope>{_SDK}[\w:]*)' does not name a",
        rf"no (?:member|type|template) named '(?P<name>\w+)' in (?:namespace )?'(?P<scope>{_SDK}[\w:]*)'",
        rf"'(?P<name>{_SDK}[\w:]*)' has not been declared",
    )
]
# An inherited method, an overload or a name brought in by `using` may be the stand-in's gap or the user's slip.
_PERHAPS_MISSING = re.compile(
    rf"was not declared in this scope|use of undeclared|does not override|does not name a type|call to '{_SDK}::"
)
_COVERAGE = (
    "It covers the part of the SDK listed in `help(ipu.custom_ops)`. Write that step as a codelet, or build with the "
    "SDK enabled."
)
# Inline assembly, an intrinsic, or a vertex whose compute() is only declared.
_ASSEMBLY = re.compile(
    r"no such instruction|unknown mnemonic|invalid instruction mnemonic|in .asm.|unknown register name"
    r"|__builtin_(?:ipu|colossus)\w+|undefined reference to [^\n]*::compute\("
)
ASSEMBLY = "IPU assembly, which the host stand-in cannot run. Give it a C++ version for when __IPU__ is not defined."


def explain(output: str) -> str:
    """A line to add to the errors, or nothing."""
    if _ASSEMBLY.search(output):
        return f"\nA codelet needs {ASSEMBLY}"
    found = [match.groupdict() for pattern in _MISSING for match in pattern.finditer(output)]
    names = sorted({"::".join(filter(None, (match.get("scope"), match["name"]))) for match in found})
    if names:
        return f"\nThe host stand-in does not have {', '.join(names)}. {_COVERAGE}"
    if _PERHAPS_MISSING.search(output):
        return f"\nIf the SDK has this name, then the host stand-in does not. {_COVERAGE}"
    return ""
