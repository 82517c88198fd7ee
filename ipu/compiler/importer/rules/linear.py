"""Matrix products, Einsum and Fourier transforms."""

import math
import re
from typing import List, Optional, Set, Tuple

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.compiler.importer.registry import Context, lowering
from ipu.compiler.importer.values import check_size
from ipu.ir.inference import normalize_axis


@lowering("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind == "f" and a.size and b.size:
        return a @ b
    # An IPU's matrix units take floats only, and float32 would round large integers.
    if min(a.ndim, b.ndim) == 1:
        return bF.sum(a * b, -1) if b.ndim == 1 else bF.sum(a[:, None] * b, -2)
    return bF.sum(a[..., None] * b[..., None, :, :], -2)


@lowering("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Optional[Tensor] = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = matmul(bF.swapaxes(a, -1, -2) if transA and a.ndim > 1 else a, b.T if transB else b)
    y = _scaled(y, alpha)
    if c is not None and beta:
        c = _scaled(c, beta)
        y = y + c if y.dtype == c.dtype else bF.cast(y) + bF.cast(c)
    return bF.cast(y, a.dtype)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * (int(factor) if x.dtype.kind != "f" and factor.is_integer() else factor)


def _letters(term: str, rank: int) -> List[str]:
    """A term's axes. Those of an ellipsis are numbered from the right, as broadcasting lines them up."""
    if not re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", term):
        raise ValueError(f"{term!r} is not a term of an Einsum equation")
    before, dots, after = term.partition("...")
    hidden = rank - len(before) - len(after) if dots else 0
    return [*before, *map(str, range(hidden, 0, -1)), *after]


def _arrange(x: Tensor, axes: List[str], *groups: List[str]) -> Tensor:
    """One axis for each group of letters."""
    sizes = dict(zip(axes, x.shape))
    x = bF.transpose(x, [axes.index(letter) for group in groups for letter in group])
    return bF.reshape(x, [math.prod(sizes[letter] for letter in group) for group in groups])


def _simplify(x: Tensor, axes: List[str], needed: Set[str]) -> Tuple[Tensor, List[str]]:
    """Take diagonals, sum the axes that nothing later needs, and drop those of size 1, which broadcast."""
    for letter in dict.fromkeys(axes):
        places = [place for place, other in enumerate(axes) if other == letter]
        if len(places) > 1:
            rest = [place for place in range(len(axes)) if place not in places]
            x = bF.transpose(x, places + rest)[(np.arange(x.shape[places[0]]),) * len(places)]
            axes = [letter, *(axes[place] for place in rest)]
    x = bF.sum(x, [place for place, letter in enumerate(axes) if letter not in needed], keepdims=True)
    return bF.squeeze(x), [letter for letter, size in zip(axes, x.shape) if size != 1]


def einsum_terms(equation: str, ranks: List[int]) -> Tuple[List[List[str]], List[str]]:
    """The axes of each input, and those of the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_letters(term, rank) for term, rank in zip(left.split(","), ranks)]
    if left.count(",") + 1 != len(ranks) or list(map(len, terms)) != ranks:
        raise ValueError(f"the equation {equation!r} does not fit its inputs' ranks")
    every = [letter for axes in terms for letter in axes]
    right = right if arrow else "..." + "".join(sorted(c for c in every if c.isalpha() and every.count(c) == 1))
    return terms, _letters(right, len(right.replace(".", "")) + len({c for c in every if c.isdigit()}))


@lowering("Einsum")
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    """Contract from the left, each pair as one batched matrix product."""
    terms, output = einsum_terms(equation, [x.ndim for x in inputs])
    y, held = _simplify(inputs[0], terms[0], set(output).union(*terms[1:]))
    for position, x in enumerate(inputs[1:], start=1):
        later = set(output).union(*terms[position + 1 :])
        x, axes = _simplify(x, terms[position], later | set(held))
        y, held = _simplify(y, held, later | set(axes))
        batch, inner = ([c for c in held if c in axes and (c in later) == kept] for kept in (True, False))
        rows, columns = [c for c in held if c not in axes], [c for c in axes if c not in held]
        sizes = {**dict(zip(held, y.shape)), **dict(zip(axes, x.shape))}
        a, b = _arrange(y, held, batch, rows, inner), _arrange(x, axes, batch, inner, columns)
        held = batch + rows + columns
        y = bF.reshape(matmul(a, b) if inner else a * b, [sizes[c] for c in held])
    return bF.cast(_arrange(y, held, *([c] if c in held else [] for c in output)), inputs[0].dtype)


def _fourier(x: Tensor, length: int, inverse: bool, onesided: bool) -> Tensor:
    """The transform of [..., n, 1 or 2] as one matrix product. Past `length`, the input is ignored."""
    half = length // 2 + 1
    x = x[..., : half if inverse and onesided else length, :]
    count, bins = x.shape[-2], half if onesided and not inverse else length
    check_size([count, bins, 4])
    turns = np.exp((2j if inverse else -2j) * np.pi * (np.outer(np.arange(count), np.arange(bins)) % length) / length)
    turns = turns / length if inverse else turns
    if inverse and onesided:  # the bins that are left out mirror the others
        turns[1 : (length + 1) // 2] *= 2
    parts = np.stack([turns, turns * 1j], 1)[:, : x.shape[-1]]
    matrix = np.stack([parts.real] if inverse and onesided else [parts.real, parts.imag], -1)
    y = bF.cast(bF.flatten(x, -2)) @ matrix.reshape(count * x.shape[-1], -1)
    return bF.cast(y.reshape([*x.shape[:-2], bins, -1]), x.dtype)


@lowering("DFT")
def dft(
    x: Tensor,
    dft_length: Optional[int] = None,
    axis: Optional[int] = None,
    *,
    context: Context,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    axis = normalize_axis((1 if context.opset < 20 else -2) if axis is None else axis, x.ndim)
    length = dft_length or (2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis])
    return bF.moveaxis(_fourier(bF.moveaxis(x, axis, -2), length, bool(inverse), bool(onesided)), -2, axis)


@lowering("STFT")
def stft(
    signal: Tensor,
    frame_step: int,
    window: Optional[Tensor] = None,
    frame_length: Optional[int] = None,
    *,
    onesided: int = 1,
) -> Tensor:
    signal = signal[..., None] if signal.ndim == 2 else signal  # as torch exports it
    length = frame_length or (signal.shape[1] if window is None else len(window))
    starts = np.arange(0, signal.shape[1] - length + 1, frame_step)
    check_size([len(starts), length])
    frames = bF.gather(signal, starts[:, None] + np.arange(length), 1)
    return _fourier(frames if window is None else frames * window[:, None], length, False, bool(onesided))
