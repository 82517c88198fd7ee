"""From a module to a checked graph: the routes in order, and what is said when none leads there."""

from __future__ import annotations

import io
import logging
import traceback
import warnings
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Callable, Iterator, NamedTuple

import torch

from ipu import builder as bF
from ipu.compiler.importer.aten import sentinels
from ipu.compiler.importer.aten.origins import users_line
from ipu.compiler.importer.model import Lowered
from ipu.compiler.importer.problems import BOUNDED, Problem
from ipu.compiler.importer.pytorch import branches, gradients, tracing, unseen
from ipu.compiler.importer.pytorch.bounded_checking import BoundedComparison
from ipu.compiler.importer.pytorch.calling import Call
from ipu.compiler.importer.pytorch.checking import RANDOM, Comparison, Inconclusive
from ipu.compiler.importer.pytorch.parameters import Copies, overlapping
from ipu.compiler.importer.pytorch.watching import Eager, Run, Site
from ipu.compiler.importer.scope import TooLarge
from ipu.errors import CompileError
from ipu.ir.record import record_of

_OLDEST_EXPORT = "2.6"  # the first torch whose exported graphs keep whole ops, such as a layer norm
_DRAWN = "two runs of the module itself differ, by Python's or NumPy's random numbers, and the graph keeps one draw"


class Attempt(NamedTuple):
    """`assumes` if the route took something for granted that only a comparison can confirm."""

    lowered: Lowered
    baked: set[Site]
    assumes: bool = False


def lower_call(call: Call, *, check: bool = True, trains: bool = False, only_training: bool = False) -> Lowered:
    """`trains` also prepares what a Session needs to train the graph. `only_training` gives that graph instead."""
    copies, doubts = Copies(call), []  # type: ignore[var-annotated]
    eager = Eager(call, training=only_training)
    if only_training:  # which saves a second run
        eager.state = _trained(eager)
    with torch.inference_mode(False):
        run = _first_run(eager)
        if not (run.outputs or run.changed):
            raise CompileError(f"{call.name} returns no tensor. Return one, or a tuple, a dict or a dataclass of them.")
        with _quiet():
            lowered = _lower(eager, run, copies, check, doubts)
            if lowered.problems and call.bounds == {}:  # as a mixture of experts, it may import without them
                lowered, doubts = _without_bounds(eager, run, copies, check) or (lowered, doubts)
            if trains and not (only_training or lowered.problems or lowered.graph.imported.extents):
                in_training = _for_training(eager, run, lowered.graph, copies, check, doubts)
                lowered.graph.imported = lowered.graph.imported._replace(in_training=in_training)
    if doubts and not lowered.problems:
        warnings.warn(_unchecked(call.name, doubts), stacklevel=4)
    return lowered


def _without_bounds(eager: Eager, run: Run, copies: Copies, check: bool) -> tuple[Lowered, list[str]] | None:
    eager.call.bounds, doubts = None, []  # type: ignore[var-annotated]
    try:
        lowered = _lower(eager, run, copies, check, doubts)
    except CompileError:
        return None
    return None if lowered.problems or lowered.notes else (lowered, doubts)


def _unchecked(what: str, doubts: list[str]) -> str:
    return f"The import of {what} is not fully checked: {'; '.join(dict.fromkeys(doubts))}."


def _for_training(
    evaluating: Eager, evaluated: Run, graph: bF.Graph, copies: Copies, check: bool, doubts: list[str]
) -> bF.Graph | CompileError | None:
    """The graph of the module in its own mode. Inference does not need it, so an error waits for a Session."""
    call = evaluating.call
    if pair := overlapping(call):
        return CompileError(
            f"{call.name} cannot be trained as in torch: its parameters {pair[0]!r} and {pair[1]!r} share memory. "
            "Keep one, and take the view of it in forward()."
        )
    places = gradients.own_gradients(evaluating, evaluated) if check else []
    if refusal := gradients.refusal(evaluating, graph, places, doubts):
        return refusal
    is_same = not (evaluated.changed or any(part.training for part in call.module.modules()))
    if is_same and not evaluated.reads:
        return None
    eager, own = Eager(call, training=True), []  # type: ignore[var-annotated]
    try:
        run = _first_run(eager)
        if is_same and _varying(run) == _varying(evaluated):  # Python reads no parameter
            return None
        if refusal := _written_parameter(call, run):
            return refusal
        trained = _lower(eager, run, copies, check, own).require()
    except CompileError as error:
        remedy = "\nTo train it as it runs in evaluation mode, call its eval() first." * (not is_same)
        return CompileError(f"In training mode, {error}{remedy}")
    random = {node.op for node in trained.module.graph.walk() if record_of(node).random}
    only_drops = not run.noise or random == {"Dropout"}  # LayerDrop draws even at a rate of 0
    if unsaid := [doubt for doubt in own if doubt not in doubts and not (only_drops and doubt == RANDOM)]:
        trained.imported = trained.imported._replace(warning=_unchecked(f"{call.name} in training mode", unsaid))
    further = [place for place in gradients.own_gradients(eager, run) if place not in places] if check else []
    return gradients.refusal(eager, trained, further, doubts) or trained


def _varying(run: Run) -> dict[Site, list[bool]]:
    return {site: [read.varies for read in reads] for site, reads in run.reads.items()}


def _written_parameter(call: Call, run: Run) -> CompileError | None:
    for name in (name for name, x in call.module.named_parameters() if x.requires_grad and name in run.changed):
        return CompileError(
            f"{call.name} cannot be trained as in torch: its forward() writes to the parameter {name!r}, which the "
            "optimizer writes too. Compute the changed value without storing it, or freeze the parameter."
        )
    return None


def _trained(eager: Eager) -> set[str]:
    return {name for name, x in eager.call.module.named_parameters() if x.requires_grad and eager.training}


def _first_run(eager: Eager) -> Run:
    try:
        run, known = eager.run(), eager.state
        eager.state = {*run.changed, *_trained(eager)}
        return eager.run() if eager.state != known and run.reads else run
    except Exception as error:  # the module is the user's code, and may raise anything
        raise CompileError(f"{eager.call.name} fails on the example inputs{_place(error)}: {error}") from error


def _lower(eager: Eager, run: Run, copies: Copies, check: bool, doubts: list[str]) -> Lowered:
    attempt = _first_success(eager, run, copies)
    if run.uncounted:
        reason = "the shape of its result depends on the data, since it takes the largest index for the last class"
        attempt.lowered.problems[:] = [
            Problem("one_hot", reason, "Give `num_classes`.", (*dict.fromkeys(run.uncounted),))
        ]
    tests = {} if attempt.lowered.problems else branches.examine(eager, run, attempt.baked)
    answers = {site: branch.answer for site, branch in tests.items() if branch.answer is not None}
    if any(read.varies and read.value != answer for site, answer in answers.items() for read in run.reads[site]):
        attempt = _first_success(eager, eager.run(answers), copies)
    lowered, baked = attempt.lowered, attempt.baked
    if lowered.problems or not check:
        return lowered
    problem, agreed = None, []
    is_drawn = not eager.call.meta and unseen.is_drawn(eager, run)
    try:
        if is_drawn:
            raise Inconclusive(_DRAWN)
        if lowered.notes:
            raise Inconclusive("its results are padded to a fixed size")
        if run.uncomputed:
            raise Inconclusive(f"torch cannot compute {', '.join(run.uncomputed)}")
        comparison = (BoundedComparison if lowered.graph.imported.extents else Comparison)(eager, lowered.graph, run)
        agreed = comparison.runs
        problem = comparison.problem(thorough=bool(baked) or attempt.assumes)
        doubts += comparison.doubts
    except Inconclusive as reason:
        doubts.append(str(reason))
    suspects = branches.deciding(tests, agreed) or (
        [] if problem is None else [x for x in baked if x not in tests or tests[x].matters] or baked
    )
    if is_drawn and eager.training:
        problem = Problem("Python", _DRAWN, "Draw them with torch, and use torch.where for a branch.", ())
    elif not (problem or suspects or is_drawn or eager.call.meta):
        problem, suspects = unseen.state(eager, run), unseen.stale(eager, run, baked)
    if suspects:
        problem = branches.problem(suspects, f". So {problem.reason}" if problem else "")
    elif unproven := sorted({site.line for site in baked if site not in tests or tests[site].is_open}):
        doubts.append(
            f"Python reads a tensor's value at {', '.join(unproven)}, and the graph keeps one outcome, which was "
            "right for each input that was tried"
        )
    lowered.problems += [problem] if problem else []
    return lowered


def _routes(eager: Eager, run: Run, copies: Copies) -> Iterator[Callable[[], Attempt]]:
    def exported(insists: bool) -> Attempt:
        from ipu.compiler.importer.pytorch.exporting import export

        lowered, stand = export(eager, run, copies, insists=insists)
        return Attempt(lowered, stand.baked, insists)

    scripted = any(isinstance(part, torch.jit.ScriptModule) for part in eager.call.module.modules())
    is_bounded = eager.call.bounds is not None and run.resizes  # such shapes are followed in ONNX's ops
    is_for_tracing = scripted or is_bounded or any(hasattr(function, "symbolic") for function in run.functions)
    if is_for_tracing:
        yield lambda: Attempt(*tracing.trace(eager, run, copies, dynamo=False))
    if run.uncomputed:
        return
    if torch.__version__ >= _OLDEST_EXPORT:
        yield lambda: exported(False)
        if run.selects or any(read.varies for reads in run.reads.values() for read in reads):
            yield lambda: exported(True)
    if not is_for_tracing:
        yield lambda: Attempt(*tracing.trace(eager, run, copies, dynamo=False))
    if tracing.HAS_DYNAMO:  # which assumes that no selection is empty
        yield lambda: Attempt(*tracing.trace(eager, run, copies, dynamo=True), is_bounded)


def _first_success(eager: Eager, run: Run, copies: Copies) -> Attempt:
    """Failing that, the first attempt that could list its problems."""
    refused, errors = [], []
    for route in _routes(eager, run, copies):
        try:
            attempt = route()
        except TooLarge as error:
            raise CompileError(f"{eager.call.name} is too large to import: {error}.") from None
        except Exception as error:  # torch's exporters share no base class
            errors.append(error)
            continue
        remedies = [problem.remedy for problem in attempt.lowered.problems]
        if not remedies or sentinels.REMEDY in remedies:  # which the other routes would wrap around
            return attempt
        refused.append(attempt)
    if eager.call.bounds is not None:  # one route has no bounded form, and would advise what is set already
        useful = [x for x in refused if not any(BOUNDED in problem.remedy for problem in x.lowered.problems)]
        refused = useful if useful or errors else refused
    if refused:
        return refused[0]
    cause = " ".join(str(errors[0]).strip().split("\n\n")[0].split())[:500]
    lines = sorted({site.line for site, reads in run.reads.items() if any(read.varies for read in reads)})
    reads = f" Python reads a tensor's value at {', '.join(lines)}: use torch.where for a branch." * bool(lines)
    reads += f" {BOUNDED}" * (run.resizes and eager.call.bounds is None)
    raise CompileError(
        f"{eager.call.name} could not be exported by torch{_place(errors[0])}: {cause}\n"
        f"Write that part with torch's ops on tensors of fixed shapes, or move it out of the module to the host.{reads}"
    ) from errors[0]


def _place(error: BaseException) -> str:
    line = users_line((frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__))
    return f" at {line}" if line else ""


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters print whole graphs. What the module itself says has shown in its first run."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)
