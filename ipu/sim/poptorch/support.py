"""Which of torch's ops PopTorch 3.4 lowers, and in which forms. Paths are under poptorch/source/ in its repository.

PopTorch sits behind torch's dispatcher, so it meets a function as the ATen ops that torch makes of it. It evaluates
constant expressions on the host and drops what no output needs. Only what is left must have a handler.
"""

from __future__ import annotations

import os
import sys
import traceback
from contextlib import contextmanager
from typing import Any, Callable, Iterable, Iterator, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import ipu
from ipu.sim.poptorch.errors import Unsupported
from ipu.sim.poptorch.forms import widened
from ipu.sim.poptorch.structures import tensors_in

# With a handler in popart_canonicalization/, less those that torch takes apart before PopTorch meets them.
_HANDLED = """
_adaptive_avg_pool2d _adaptive_avg_pool3d _cdist_forward _convolution _embedding_bag _log_softmax _prelu_kernel
_reshape_alias _softmax _unsafe_view _weight_norm_interface abs acos acosh add addcdiv addcmul addmm addmv all amax amin
any arange argmax argmin argsort asin asinh atan atan2 atanh avg_pool2d avg_pool3d baddbmm bernoulli
binary_cross_entropy binary_cross_entropy_with_logits bincount bitwise_and bitwise_not bitwise_or bitwise_xor bmm
bucketize cat ceil celu clamp clamp_max clamp_min clone col2im constant_pad_nd convolution copy cos cosh count_nonzero
cumprod cumsum detach div dot elu embedding eq erf erfc exp expand expm1 exponential flip floor floor_divide fmod frac
full full_like gather ge gelu glu gt hardshrink hardsigmoid hardswish hardtanh im2col index index_fill index_put
index_reduce index_select isnan le leaky_relu linalg_cross linalg_vector_norm log log10 log1p log2 log_sigmoid_forward
logical_and logical_not logical_or logsumexp lt masked_fill max max_pool2d_with_indices max_pool3d_with_indices maximum
mean median min minimum mish mm mse_loss mul mv nansum native_batch_norm native_group_norm native_layer_norm ne neg
new_full new_ones new_zeros nll_loss2d_forward nll_loss_forward norm normal ones ones_like permute pixel_shuffle pow
prod rand randint randn random randperm reciprocal reflection_pad1d reflection_pad2d relu remainder repeat
replication_pad1d replication_pad2d replication_pad3d roll round rrelu_with_noise rsqrt rsub scatter scatter_add
scatter_reduce select sigmoid sign silu sin sinh slice smooth_l1_loss soft_margin_loss softplus softshrink sort split
split_with_sizes sqrt squeeze stack std std_mean sub sum t tan tanh threshold topk transpose trunc unbind unfold uniform
unsqueeze upsample_bicubic2d upsample_bilinear2d upsample_nearest1d upsample_nearest2d upsample_nearest3d var var_mean
view where zeros zeros_like
"""
# Which torch itself writes in terms of those for any device, or which only a later torch makes of them.
_COMPOSED = """
_euclidean_dist _index_put_impl _native_batch_norm_legit _native_batch_norm_legit_no_training _safe_softmax _to_copy
_unsafe_index addr alias block_diag deg2rad dist empty empty_like empty_strided fill is_same_size isinf lift_fresh
new_empty new_empty_strided rad2deg rand_like randint_like randn_like rot90 scalar_tensor select_scatter slice_scatter
unsafe_split unsafe_split_with_sizes zero
"""
LOWERED = frozenset((_HANDLED + _COMPOSED).split())
# Functions that PopTorch takes whole (dispatch_tracer/RegisterOptionalAtenOps.cpp.inc), or that have a special kernel
# on a CPU. The ops inside them say nothing of a pod.
WHOLE = frozenset(
    """adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d bilinear cosine_embedding_loss ctc_loss dropout
    dropout1d dropout2d dropout3d embedding_bag feature_dropout gru hinge_embedding_loss kl_div l1_loss lstm
    margin_ranking_loss max_pool1d one_hot poisson_nll_loss rnn_relu rnn_tanh scaled_dot_product_attention
    take_along_dim triplet_margin_loss multi_head_attention_forward""".split()
)
_SHAPE_ONLY = frozenset(
    "empty_like full_like ones_like zeros_like new_empty new_empty_strided new_full new_ones new_zeros".split()
)
_READS = ("_local_scalar_dense", "equal", "allclose")
_SIZED_BY_VALUES = ("nonzero", "masked_select", "_unique", "_unique2", "unique_consecutive", "unique_dim")
_NONZERO = (
    "Operations using aten::nonzero are unsupported because the output shape is determined by the tensor values. "
    "The IPU cannot support dynamic output shapes. Keep the shape, and mask with torch.where."
)
_REMEDIES = {
    "triu": "torch.triu is only supported within constant expressions, for example torch.ones(3, 3).triu_(). "
    "Multiply by such a mask.",
    "tril": "Multiply by a constant mask, such as torch.ones(3, 3).tril().",
    "upsample_linear1d": "Unsupported upsample mode: currently only 'nearest' is supported in one dimension.",
    "upsample_trilinear3d": "Unsupported upsample mode: currently only 'nearest' is supported in three dimensions.",
    "huber_loss": "Use smooth_l1_loss(beta=delta) * delta.",
    "index_add": "Use scatter_add.",
    "lerp": "Write start + weight * (end - start).",
    "logical_xor": "Compare two bool tensors with !=.",
    "nan_to_num": "Use torch.where with torch.isnan.",
    "adaptive_max_pool2d": "Use max_pool2d.",
}
_INTERNAL = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (torch, ipu))


def users_line() -> str:
    """The innermost line of the forward pass that is the user's, or else that of a layer of torch's."""
    found = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if file.startswith(_INTERNAL[1]) and frame.f_code.co_name == "_call":
            break
        if not file.startswith(_INTERNAL) and not file.endswith("contextlib.py"):
            return f"{file}:{line}"
        if frame.f_code.co_name == "forward":
            found.append(f"{file}:{line}")
    return found[0] if found else "the model"


def refuse(problem: str) -> None:
    raise Unsupported(f"{users_line()}: {problem}")


@contextmanager
def blaming() -> Iterator[None]:
    """Put the user's line before a refusal."""
    try:
        yield
    except Unsupported as error:
        raise Unsupported(f"{users_line()}: {error}") from None


def _read_problem(how: str) -> str:
    return (
        f"aten::item is only supported in eager mode, but was intercepted in a static graph: {how} needs a tensor's "
        "value before the graph has run. Keep it a tensor, and branch with torch.where or poptorch.cond."
    )


def refuse_read(how: str) -> None:
    refuse(_read_problem(how))


def refuse_host_tensor(x: torch.Tensor) -> None:
    refuse(
        f"Expected an IPU tensor but got tensor(device=cpu, shape={list(x.shape)}, "
        f"dtype={x.type().rpartition('.')[2].replace('Tensor', '')}). Make it a buffer with register_buffer, or move "
        "it with .to(x.device), where x is an input."
    )


def _recurrent(kind: str) -> Callable[..., str]:
    def rule(*args: Any) -> str:
        """RNNOps.cpp."""
        if isinstance(args[3], (list, tuple)):
            return f"A packed sequence is not supported by {kind}. Pad it."
        has_biases, layers, dropout, _, bidirectional = args[3:8]
        if layers != 1:
            return f"Only {kind} with 1 layer supported. Chain {layers} modules of one layer."
        if bidirectional:
            return f"bidirectional {kind} not supported. Run a second module on the flipped sequence."
        if dropout:
            return f"{kind} only supports dropout = 0.0."
        return "" if has_biases or kind == "GRU" else f"{kind} without biases not supported. Use bias=True."

    return rule


def _adaptive_pool(rank: int) -> Callable[..., str]:
    def rule(input: Any, output_size: Any) -> str:
        """PoolingOps.cpp."""
        sizes = [output_size] * rank if isinstance(output_size, int) else output_size
        for axis, (old, new) in enumerate(zip(input.shape[-rank:], sizes)):
            if new and old % new:
                return (
                    f"Input dim {axis} ({old}) is not divisible by the corresponding output dim ({new}). The results "
                    "will differ numerically from PyTorch's implementation. Pad the input, or use avg_pool."
                )
        return ""

    return rule


def _embedding(*_: Any, scale_grad_by_freq: bool = False, sparse: bool = False, **options: Any) -> str:
    if options.get("max_norm") is not None:
        return "Unsupported op aten::embedding_renorm_: leave out max_norm, and scale the rows after the lookup."
    return "Unsupported aten::embedding operation: turn off sparse and scale_grad_by_freq." * (
        scale_grad_by_freq or sparse
    )


def _embedding_bag(*args: Any, **options: Any) -> str:
    if options.get("padding_idx") is not None:
        return "Unsupported aten::embedding_bag operation: padding_idx parameter is unsupported. Use Embedding and sum."
    return _embedding(**options).replace("embedding operation", "embedding_bag operation")


def _bincount(input: Any, weights: Any = None, minlength: int = 0) -> str:
    return (
        "Bincount `minlength` must be specified and must be a constant. On the IPU MK2 platform the minimum "
        "length is also the maximum length."
    ) * (minlength <= 0)


def _one_hot(tensor: Any, num_classes: int = -1) -> str:
    return "OneHot num classes must be specified and must be constant. Give num_classes." * (num_classes == -1)


def _view(x: Any, *args: Any, **options: Any) -> str:
    other = any(isinstance(each, torch.dtype) and each != x.dtype for each in (*args, *options.values()))
    return "Viewing a tensor as another dtype is not supported. Convert it with .to(), or view it on the host." * other


def _matrix_norm(A: Any, ord: Any = "fro", *_: Any, **options: Any) -> str:
    kind = {"nuc": "nuclear norm", 2: "2-norm", -2: "2-norm"}.get(ord)
    return f"Matrix {kind} is not supported. Use the Frobenius norm, or compute it on the host." if kind else ""


def _affine(kind: str) -> Callable[..., str]:
    """NormalizationOps.cpp."""
    problem = f"{kind} needs both a weight and a bias, or neither. Give it a bias of zeros, or a weight of ones."
    return lambda *_, weight=None, bias=None, **options: problem * ((weight is None) != (bias is None))


_INDICES = "Max pool return indices not supported. Take the argmax of the windows that unfold gives."
_WEIGHTED = 'Parameter "weight" is unsupported for aten::{}. Scale the losses of reduction="none" by weight[target].'
# By the name of a function. Each takes its arguments, and gives the reason to refuse them, if there is one.
FUNCTION_RULES: dict[str, Callable[..., str]] = {
    "lstm": _recurrent("LSTM"),
    "gru": _recurrent("GRU"),
    **dict.fromkeys(("rnn_tanh", "rnn_relu"), _recurrent("RNN")),
    **{f"adaptive_avg_pool{rank}d": _adaptive_pool(rank) for rank in (1, 2, 3)},
    **{
        name: lambda *_, weight=None, op=op, **options: _WEIGHTED.format(op) * (weight is not None)
        for name, op in (("cross_entropy", "cross_entropy_loss"), ("nll_loss", "nll_loss_nd"))
    },
    "ctc_loss": lambda *_, reduction="", **options: (
        'CTCLoss with reduction="none" is currently not supported. Use "sum" or "mean".' * (reduction == "none")
    ),
    **{f"{kind}_norm": _affine(f"{kind}_norm") for kind in ("batch", "group", "instance", "layer")},
    "embedding": _embedding,
    "embedding_bag": _embedding_bag,
    "bincount": _bincount,
    "one_hot": _one_hot,
    "view": _view,
    "linalg_matrix_norm": _matrix_norm,
}


def _bilinear(x: Any, size: Any, aligned: bool, *scales: Any) -> str:
    """ReshapeOps.cpp. The op that it makes has one factor."""
    factors = [scale or new / old for scale, new, old in zip([*scales, None, None], size, x.shape[2:])]
    if factors[0] != factors[1]:
        return "Non-uniform bilinear upsampling not supported. Scale both sides alike, or use 'nearest'."
    whole = not any(scales) or factors[0] % 1 == 0
    return "" if whole else "Bilinear upsampling with non-integer factor not supported. Use 'nearest'."


def _bitwise(*args: Any) -> str:
    narrow = all(x.dtype in (torch.int8, torch.uint8) for x in tensors_in(args))
    return "Poplar does not support binary operations on 8-bit integral types. Cast to int32." * narrow


# The same, by the name of an ATen op.
_OP_RULES: dict[str, Callable[..., str]] = {
    "upsample_bilinear2d": _bilinear,
    **{f"_adaptive_avg_pool{rank}d": _adaptive_pool(rank) for rank in (2, 3)},  # for interpolate's "area"
    "upsample_bicubic2d": lambda x, size, aligned, *_: "Only support align_corners=False for 'bicubic'." * aligned,
    **{f"bitwise_{name}": _bitwise for name in ("and", "or", "xor")},
}


def _op_problem(name: str, args: Any) -> str:
    if name in LOWERED:
        return _OP_RULES[name](*args) if name in _OP_RULES else ""
    remedy = _REMEDIES.get(name, "Write it with other ops, or compute it outside the wrapped model.")
    return f"Unsupported ops found in compiled model: [aten::{name}]. {remedy}"


def _computed(op: Any, args: Any, kwargs: Any) -> Any:
    """torch 2.0 has few kernels for half on a CPU. The tracer has recorded the op by now, and needs only a result."""
    try:
        return op(*args, **kwargs)
    except RuntimeError as error:
        if "not implemented for 'Half'" not in str(error):
            raise
    result = widened(op, args, kwargs, always=True)
    return args[0].copy_(result) if op._schema.name.endswith("_") else result


class _Origin(NamedTuple):
    varies: bool = False  # from call to call
    problem: str = ""  # the first, among the ops that made it


class Judge(TorchDispatchMode):  # type: ignore[misc]
    """Follows the tensors that would be on the IPU, by their storage. Any other is a constant on the host."""

    def __init__(self, fed: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._origins = {self._key(x): _Origin(varies=True) for x in fed}
        self._judging = True
        self._read = ""  # the refusal of a read, until it is raised

    @staticmethod
    def _key(x: torch.Tensor) -> StorageWeakRef:
        return StorageWeakRef(x.untyped_storage())

    def _of(self, tensors: Any) -> list[_Origin]:
        keys = map(self._key, tensors_in(tensors))
        return [self._origins[key] for key in keys if key in self._origins]

    def on_device(self, tensors: Any) -> bool:
        return bool(self._of(tensors))

    def varies(self, tensors: Any) -> bool:
        return any(origin.varies for origin in self._of(tensors))

    def put_on_device(self, tensors: Any) -> None:
        for x in tensors_in(tensors):
            self._origins.setdefault(self._key(x), _Origin())

    def follow(self, results: Any, given: Any) -> None:
        self._follow(results, self._of(given), "clone", (), random=False)

    def require_lowered(self, outputs: Any) -> None:
        for origin in self._of(outputs):
            if origin.problem:
                raise Unsupported(origin.problem)

    @contextmanager
    def refusing_reads(self) -> Iterator[None]:
        """Raises once the call is over. An error while torch reads a call's arguments leaves its tracer with a pointer
        into this trace, and a later trace then crashes the process.
        """
        try:
            yield
        finally:
            problem, self._read = self._read, ""
            if problem:
                raise Unsupported(problem)

    @contextmanager
    def excusing(self, excused: bool = True) -> Iterator[None]:
        """For ops that PopTorch would not meet."""
        before, self._judging = self._judging, self._judging and not excused
        try:
            yield
        finally:
            self._judging = before

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._run(op, args, kwargs or {})

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = op._schema.name.partition("::")[2].rstrip("_")
        origins = self._of([args, kwargs])
        if self._judging and origins:
            if name in _READS:
                self._read = self._read or f"{users_line()}: {_read_problem('`.item()`, a test or a size')}"
            masks = name == "index" and any(x.dtype in (torch.bool, torch.uint8) for x in tensors_in(args[1]))
            if name in _SIZED_BY_VALUES or (masks and self.on_device(args[1])):
                refuse(_NONZERO)
        return self._follow(
            _computed(op, args, kwargs), origins, name, args, torch.Tag.nondeterministic_seeded in op.tags
        )

    def convolve(self, function: Any, args: Any, kwargs: Any) -> Any:
        """The tracer records a convolution from inside its kernel, which it cannot do beneath a mode."""
        with _disable_current_modes():
            result = widened(function, args, kwargs, always=torch.__version__ < "2.1")  # which has no kernel for half
        return self._follow(result, self._of([args, kwargs]), "convolution", args, random=False)

    def _follow(self, result: Any, origins: list[_Origin], name: str, args: Any, random: bool) -> Any:
        if origins or random:
            origins = [] if name in _SHAPE_ONLY else origins
            varies = random or any(origin.varies for origin in origins)
            problem = next((origin.problem for origin in origins if origin.problem), "")
            if self._judging and varies and not problem and (problem := _op_problem(name, args)):
                problem = f"{users_line()}: {problem}"
            self._origins.update((self._key(x), _Origin(varies, problem)) for x in tensors_in(result))
            if self._judging and varies and name.endswith("d_with_indices"):  # whose handler has one output
                self._origins[self._key(result[1])] = _Origin(varies, problem or f"{users_line()}: {_INDICES}")
        return result
