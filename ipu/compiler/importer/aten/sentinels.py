"""The largest and the least int64, used to lose every comparison. Those of int32 do the same on an IPU."""

from __future__ import annotations

from typing import Any

import torch

from ipu.compiler.importer.aten.origins import line_of, op_name
from ipu.compiler.importer.problems import Refusal

NARROWED = {2**63 - 1: 2**31 - 1, -(2**63): -(2**31)}
REMEDY = "An IPU's integers have 32 bits. Use a limit of torch.iinfo(torch.int32)."
_FILLS = set("masked_fill where full full_like fill scalar_tensor".split())
_COMPARES = set("eq ne lt le gt ge argmin argmax argsort".split())
_LEAST, _GREATEST = {"min", "amin", "minimum"}, {"max", "amax", "maximum"}
_MOVES = set("view _unsafe_view permute expand squeeze unsqueeze slice select clone alias copy cat flip".split())
_MOVES |= {*"index index_select gather sort topk kthvalue cummin cummax".split(), *_FILLS, *_LEAST, *_GREATEST}


def _name(node: Any) -> str:
    return str(getattr(getattr(node.target, "_schema", None), "name", "")).rpartition(":")[2]


def narrowed(node: Any, args: Any) -> Any:
    """The node's arguments. A limit that fills a tensor may be moved and compared, until a min or a max drops it."""
    limits = [x for x in args if type(x) is int and x in NARROWED]
    if not limits or _name(node) not in _FILLS | _COMPARES:
        return args
    typed = node.args[0] if _name(node) in _COMPARES else node
    if typed.meta["val"].dtype != torch.int64:
        return args
    holders, drops = [node] * (typed is node), _LEAST if limits[0] > 0 else _GREATEST
    for holder in holders:
        for user in (x for x in holder.users if x.op != "output" and _name(x) not in _COMPARES | drops):
            is_part = getattr(user.target, "__name__", "") == "getitem"
            if not (is_part or _name(user) in _MOVES or _name(user).startswith(("_assert", "sym_"))):
                raise Refusal(
                    f"its value {limits[0]} does not fit 32 bits, and `{op_name(user)}` at {line_of(user)} computes "
                    "with it",
                    REMEDY,
                )
            if user not in holders and not (is_part and user.args[1]):  # a second result holds places
                holders.append(user)
    return tuple(NARROWED.get(x, x) if type(x) is int else x for x in args)
