"""A transformer's matrix products on a CPU, through oneDNN.

torch gives those of float32 and of attention to MKL, which on AMD's cores is several times slower.
"""

import timeit
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class Activation(NamedTuple):
    """By oneDNN's names."""

    name: str = "none"
    variant: str = ""

    def __call__(self, values: Tensor) -> Tensor:
        if self.name == "gelu":
            return functional.gelu(values, approximate=self.variant)
        return values.relu() if self.name == "relu" else values


ACTIVATIONS = (Activation("relu"), Activation("gelu", "none"), Activation("gelu", "tanh"))


class FusedLinear(nn.Module):
    """activation(linear(inputs)), in autocast's precision.

    The bias stays in float32. Rounding it moves all tokens alike, which no pooling averages out.
    """

    def __init__(self, layer: nn.Linear, activation: Activation | None = None) -> None:
        super().__init__()
        self._weight, self._bias = layer.weight.detach(), layer.bias
        self.activation = activation or Activation()
        self._packed: Tensor | None = None  # the weight, as oneDNN wants it
        self._calls = 0

    def forward(self, input: Tensor) -> Tensor:
        weight, precision = self._weight, _precision(input)
        is_half = precision == torch.bfloat16
        if not (is_half or (precision == torch.float32 and onednn_wins_in_float32())):
            return self.activation(functional.linear(input, weight, self._bias))
        self._calls += 1
        if is_half or (self._calls > _CALLS_WORTH_PACKING and weight.numel() <= _LARGEST_PACKED):
            if self._packed is None or self._packed.dtype != precision:
                self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(precision), _ROWS)
            weight = self._packed
        return _onednn_linear(input.to(precision), weight, self._bias, self.activation)


_ROWS = 512  # of a usual product
# In float32, where packing gains less and doubles the weight's memory.
_CALLS_WORTH_PACKING, _LARGEST_PACKED = 16, 2**21


def _precision(inputs: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else inputs.dtype


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, then: Activation) -> Tensor:
    """The private operator that torch.compile emits for a CPU, without the compiling."""
    linear = torch.ops.mkldnn._linear_pointwise.default
    return cast(Tensor, linear(inputs, weight, bias, then.name, [], then.variant))


@cache
def onednn_wins_in_float32() -> bool:
    """By a clear margin, so that one machine nearly always chooses alike."""
    inputs, weight = torch.ones(_ROWS, 256), torch.ones(512, 256)

    def seconds(product: Callable[..., Tensor], *more: Any) -> float:
        return min(timeit.repeat(lambda: product(inputs, weight, *more), number=1, repeat=8))

    return 1.2 * seconds(_onednn_linear, None, Activation()) < seconds(functional.linear)


class FastAttention(TorchFunctionMode):
    """While it is entered, any library's attention in this thread takes the routes below."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is functional.scaled_dot_product_attention:
            func = _attention
        elif func is functional.multi_head_attention_forward:
            # It would copy its weights for each token of an input that is transposed.
            dense = {id(each): each.contiguous() for each in args[:3]}
            args = (*(dense[id(each)] for each in args[:3]), *args[3:])
        return func(*args, **kwargs or {})


_MAX_SCORES = 2**20  # at once, so that they stay in the cache
_FEW_KEYS = 64


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    **options: Any,
) -> Tensor:
    """Of (B, H, L, D) tensors. Masks, and short sequences in float32, are left to torch."""
    is_plain = attn_mask is None and not (dropout_p or is_causal)
    is_aligned = query.ndim > 2 and query.shape[:-2] == key.shape[:-2] == value.shape[:-2]
    precision, is_long = _precision(query), query.shape[-2] * key.shape[-2] > _MAX_SCORES // 2
    is_faster = precision == torch.bfloat16 or (
        precision == torch.float32 and is_long and onednn_wins_in_float32()
    )
    if not (is_plain and is_aligned and is_faster):
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **options
        )
    scale = scale or query.shape[-1] ** -0.5
    if (
        key.shape[-2] <= _FEW_KEYS and not is_long
    ):  # the copies below would cost more than they save
        return (key @ query.mT).float().mul_(scale).softmax(-2).to(precision).mT @ value
    dense = partial(torch.empty, dtype=precision)
    query = torch.mul(query, scale, out=dense(query.shape))
    # Scores are rounded to bfloat16. Centred keys keep them small, and give the same softmax.
    key = torch.sub(key, key.mean(-2, keepdim=True), out=dense(key.shape))
    value = value.to(precision).contiguous()
    heads = [each.flatten(0, -3) for each in (query, key, value)]
    mixed_NLD = _mix_by_sigmoid(*heads) if is_long else None
    return (_mix(*heads) if mixed_NLD is None else mixed_NLD).view(*query.shape[:-1], -1)


def _mix(queries_NLD: Tensor, keys_NSD: Tensor, values_NSD: Tensor) -> Tensor:
    mixed_NLD = values_NSD.new_empty(*queries_NLD.shape[:2], values_NSD.shape[2])
    rows = max(_MAX_SCORES // keys_NSD.shape[1], 1)
    heads = max(rows // queries_NLD.shape[1], 1)
    for first in range(0, len(mixed_NLD), heads):
        some = slice(first, first + heads)
        keys_NDS = keys_NSD[some].mT
        parts = (each[some].split(rows, 1) for each in (queries_NLD, mixed_NLD))
        for queries, mixed in zip(*parts, strict=True):
            shares_NLS = torch.bmm(queries, keys_NDS).to_mkldnn().softmax(-1).to_dense()
            torch.bmm(shares_NLS, values_NSD[some], out=mixed)
    return mixed_NLD


_SHIFT = 64.0  # the best score of centred keys is at least 0, and exp(-64) is far from underflow


def _mix_by_sigmoid(queries_NLD: Tensor, keys_NSD: Tensor, values_NSD: Tensor) -> Tensor | None:
    """The same without a pass for the softmax, or None if a score is too high for that.

    oneDNN can end a product with a sigmoid, which far below zero is the exponential.
    A row of ones under the values gives each query's total.
    """
    shift_S = torch.full([keys_NSD.shape[1]], -_SHIFT)
    values_NDS, sums = functional.pad(values_NSD.mT, (0, 0, 0, 1), value=1), []
    for queries_LD, keys_SD, values_DS in zip(queries_NLD, keys_NSD, values_NDS, strict=True):
        for queries in queries_LD.split(max(4 * _MAX_SCORES // len(keys_SD), 1)):
            shares_LS = _onednn_linear(queries, keys_SD, shift_S, Activation("sigmoid"))
            sums.append(_onednn_linear(values_DS, shares_LS, None, Activation()))
    sums_DNL = torch.cat(sums, 1).unflatten(1, queries_NLD.shape[:2])
    # Below this total, no sigmoid is further from the exponential than its rounding.
    is_exact = sums_DNL[-1].max() < torch.finfo(sums_DNL.dtype).eps / 2
    return (sums_DNL[:-1] / sums_DNL[-1]).permute(1, 2, 0).contiguous() if is_exact else None
