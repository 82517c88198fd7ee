"""The walk over an ATen graph: each node is computed by torch if its inputs are constants, and else lowered."""

from __future__ import annotations

import operator
from collections import Counter
from typing import Any, Callable, Sequence

import numpy as np
import torch
from torch.fx.node import map_aggregate, map_arg
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.compiler.importer.aten import scalars, selections, sentinels
from ipu.compiler.importer.aten.indexing import is_mask
from ipu.compiler.importer.aten.origins import line_of, op_name, scope_of
from ipu.compiler.importer.aten.registry import Rule, as_type, rule_for
from ipu.compiler.importer.aten.tensors import dtype_of, known, widened
from ipu.compiler.importer.problems import Refusal
from ipu.compiler.importer.scope import Incomplete, Ledger
from ipu.compiler.importer.values import Known, Missing, check_size
from ipu.ir.dtypes import Info

# Keywords that say how a result is stored. Its dtype reaches a rule as `out`.
_STORAGE = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit"}
_STORAGE |= {"requires_grad", "generator", "sparse_grad", "output_dtype"}
_SHAPE_ONLY = {f"aten::{name}" for name in ("full_like", "empty_like")}
_SYMBOLIC = {torch.SymInt: "int32", torch.SymFloat: "float32", torch.SymBool: "bool"}


class Count(int):
    """The padded length of a selection. It may size a tensor of such rows, and is not a number to compute with."""


class Walk:
    """Lowers into the open graph. A value is a bF tensor, a torch tensor that is known, a number, or a list."""

    def __init__(self, ledger: Ledger, nodes: Sequence[Any]) -> None:
        self.ledger = ledger
        self.selections = selections.Selections(nodes)
        self._scopes: Counter[str] = Counter()
        self._known = WeakIdKeyDictionary()

    def run(self, module: Any, inputs: Sequence[Any]) -> list[Any]:
        nodes = list(module.graph.nodes)
        values = dict(zip((node for node in nodes if node.op == "placeholder"), inputs))
        needed, last_uses = {nodes[-1]}, {}
        for node in reversed(nodes):
            last_uses[node] = [x for x in node.all_input_nodes if x not in needed] if node in needed else []
            needed.update(last_uses[node])
        for node in (node for node in nodes[:-1] if node in needed and node not in values):
            values[node] = Missing()
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
                continue
            self.ledger.spend(1, node.name)
            with self.ledger.noting(op_name(node), line_of(node)), scope_of(node, self._scopes):
                values[node] = self._value(node, *map_arg((node.args, node.kwargs), values.__getitem__))
            for spent in last_uses[node]:
                del values[spent]
        return list(map_arg(nodes[-1].args[0], values.__getitem__))

    def tensor(self, value: Any) -> Any:
        """A known torch tensor as a constant of the graph, and anything else as it is."""
        if isinstance(value, (list, tuple)):
            return [self.tensor(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        if value not in self._known:
            self._known[value] = known(value)
        return self._known[value].tensor()

    def result(self, node: Any, value: Any) -> Tensor | Known:
        if self.selections.padded(node.meta["val"]):
            raise selections.refusal()
        return known(value) if isinstance(value, torch.Tensor) else value

    def _value(self, node: Any, args: Any, kwargs: Any) -> Any:
        op, declared, given = node.target, node.meta.get("val"), []  # type: ignore[var-annotated]
        map_aggregate((args, kwargs), given.append)
        if any(isinstance(value, Missing) for value in given):
            self.ledger.unchecked += 1
            raise Incomplete
        if op is operator.getitem:
            if args[0][args[1]] is None:
                raise Refusal(f"its result {args[1]} is only for torch's own backward pass", "Use its first result.")
            return args[0][args[1]]
        if isinstance(op, torch._ops.HigherOrderOperator):
            return self._control(op.name(), *args, **kwargs)
        if op is torch.ops.aten.sym_size.int:
            return (Count if self.selections.padded(node.args[0].meta["val"]) else int)(self.selections.size(declared))
        args = sentinels.narrowed(node, args)
        counts, is_op = any(isinstance(value, Count) for value in given), isinstance(op, torch._ops.OpOverload)
        if counts and not (is_op and self.selections.padded(declared)):
            args, kwargs = map_arg((node.args, node.kwargs), dict(self._counted(node, args, kwargs)).__getitem__)
            map_aggregate((args, kwargs), given.append)
        if is_op and op._schema.name in _SHAPE_ONLY and isinstance(given[0], Tensor):
            given[0] = torch.empty((), dtype=node.args[0].meta["val"].dtype).expand(given[0].shape)
            args = (given[0], *args[1:])
        is_random = is_op and torch.Tag.nondeterministic_seeded in op.tags
        if not is_random and not any(isinstance(value, Tensor) for value in given):
            return self._fold(op, args, kwargs, declared)
        if not is_op:
            return scalars.compute(op, self.tensor(args), _SYMBOLIC[type(declared)])
        return self._lower(node, _named(op, args, kwargs))

    def _counted(self, node: Any, args: Any, kwargs: Any) -> list[tuple[Any, Any]]:
        """Each of a node's inputs with its value, and the true length of a selection for the padded one."""
        sources: list[Any] = []
        values: list[Any] = []
        map_aggregate((node.args, node.kwargs), sources.append)
        map_aggregate((args, kwargs), values.append)
        return [
            (x, self.selections.counts[x.meta["val"].node.expr] if isinstance(value, Count) else value)
            for x, value in zip(sources, values)
            if isinstance(x, torch.fx.Node)
        ]

    def _fold(self, op: Any, args: Any, kwargs: Any, declared: Any) -> Any:
        if isinstance(declared, torch.Tensor) and not getattr(op, "is_view", True) and not selections.symbols(declared):
            check_size(declared.shape, declared.element_size())
        if self.selections.padded(declared) and op._schema.name not in (*_SHAPE_ONLY, "aten::full", "aten::empty"):
            raise selections.refusal()
        args, kwargs = tree_map_only((torch.Tensor, torch.dtype), widened, (args, kwargs))
        if any(getattr(x, "is_meta", False) for x in tree_leaves((args, kwargs))):  # it has no values either
            args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
            kwargs = {name: value for name, value in kwargs.items() if name != "device"}
        try:
            result = op(*args, **kwargs)
        except RuntimeError as error:
            raise ValueError(error) from None
        if "empty" in getattr(op, "__name__", ""):
            result.zero_()
        self.selections.settle(declared, result)
        return result

    def _lower(self, node: Any, arguments: dict[str, Any]) -> Any:
        op, declared = node.target, node.meta["val"]
        described = _named(op, *map_arg((node.args, node.kwargs), lambda x: x.meta["val"]))
        if any(x.is_complex() for x in tree_leaves((described, declared)) if isinstance(x, torch.Tensor)):
            raise Refusal("an IPU has no complex numbers", "Keep the real and the imaginary part in two tensors.")
        arguments = {name: self.tensor(value) for name, value in arguments.items()}
        if op._schema.name == "aten::nonzero":
            return bF.stack(self.selections.select(arguments["self"], declared), 1)
        chosen = declared if op._schema.name == "aten::index" else described.get("values")
        if selections.symbols(chosen) and any(map(is_mask, arguments.get("indices", ()))):
            arguments["indices"] = self.selections.unmasked(arguments["indices"], chosen)
        outs = [self._info(x) for x in (declared if isinstance(declared, (list, tuple)) else [declared])]
        if not any(out.size for out in outs):
            results: Any = [None] * len(outs)
        else:
            rule, valid = rule_for(op), self.selections.valid(op, described, declared)
            if rule is None:
                raise Refusal(
                    "PopART lacks this op, and no rule lowers it", "Write it with other ops, or as a custom op."
                )
            if valid is not None and "valid" not in rule.keywords:
                raise selections.refusal()
            first = next(iter(described.values()))
            layout = (first.stride(), first.storage_offset()) if "layout" in rule.keywords else None
            results = _apply(
                rule, op, arguments, out=outs[0], training=self.ledger.training, valid=valid, layout=layout
            )
        results = [*(results if isinstance(results, (list, tuple)) else [results]), *[None] * len(outs)]
        fitted = [_fitted(result, out) for result, out in zip(results, outs)]
        return fitted if isinstance(declared, (list, tuple)) else fitted[0]

    def _info(self, declared: Any) -> Info:
        if isinstance(declared, torch.Tensor):
            return Info(tuple(map(self.selections.size, declared.shape)), dtype_of(declared.dtype))
        return Info((), np.dtype(_SYMBOLIC.get(type(declared), "float32")))

    def _control(self, name: str, *arguments: Any, **options: Any) -> list[Any]:
        def body(module: Any, outer: Sequence[Any]) -> Callable[..., Any]:
            def call(inner: Sequence[Any] = ()) -> list[Any]:
                results = self.run(module, [*inner, *outer])
                if any(isinstance(value, Missing) for value in results):
                    raise Incomplete
                return self.tensor(results)

            return call

        if name == "cond":
            predicate, *branches, outer = arguments
            calls = [body(branch, outer) for branch in branches]
            return bF.cond(predicate != 0, *calls) if isinstance(predicate, Tensor) else calls[not predicate]()
        if name == "while_loop":
            condition, step, state, outer = arguments
            start = [bF.constant(x) if isinstance(x, int) else x for x in self.tensor(state)]
            return bF.while_loop(
                lambda now: body(condition, outer)(now)[0], body(step, outer), start, max_iterations=2**31 - 1
            )
        if name not in ("scan", "map_impl"):
            raise Refusal(
                "no rule lowers this kind of control flow", "Use torch.cond, torch.while_loop or a Python loop."
            )
        step, state, rows, outer = arguments if name == "scan" else (arguments[0], [], *arguments[1:])
        rows, stacked = self.tensor(rows), []
        for index in self.ledger.steps(len(rows[0]), name):
            results = body(step, outer)([*state, *(x[index] for x in rows)])
            state = results[: len(state)]
            stacked.append(results[len(state) :])
        return [*state, *map(bF.stack, zip(*stacked))]


def _named(op: Any, args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
    """Every argument of the op's schema, in its order."""
    declared = op._schema.arguments
    return {x.name: args[n] if n < len(args) else kwargs.get(x.name, x.default_value) for n, x in enumerate(declared)}


def _apply(rule: Rule, op: Any, arguments: dict[str, Any], **offered: Any) -> Any:
    keywords = {x.name for x in op._schema.arguments if x.kwarg_only}
    given = {name: arguments[name] for name in keywords - _STORAGE}
    given.update((name, value) for name, value in offered.items() if name in rule.keywords)
    return rule.function(*(value for name, value in arguments.items() if name not in keywords), **given)


def _fitted(result: Tensor | None, out: Info) -> Any:
    """An empty tensor has only one possible value, so it becomes known."""
    if not out.size:
        return torch.from_numpy(np.zeros(*out))
    return None if result is None else as_type(result, out.dtype).reshape(out.shape)
