"""Each CUDA kernel is the CPU's on the same memory, behind the checks that a GPU makes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tests.simulated_cuda.memory import CPU, block_of, copy, launch, on_device, on_host, to_copy
from tests.simulated_cuda.state import machine, note_hazard, shapes
from tests.simulated_cuda.streams import (
    Stream,
    current_stream,
    generators,
    host_waits,
    lock,
    run_kernel,
)

_OLDEST_CAPABILITY = (7, 5)  # that torch's builds for CUDA 13 have kernels for
_NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"
_HALVES = (torch.float16, torch.bfloat16)
_libraries: list[torch.library.Library] = []  # registrations last as long as these do


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in tensors_in(part)]
    return []


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(change, part) for part in value)
    return (
        {k: map_tensors(change, v) for k, v in value.items()} if isinstance(value, dict) else value
    )


@contextmanager
def plainly() -> Iterator[None]:
    with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
        yield


_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "convolution"}
_PRODUCTS |= {"convolution_backward", "cudnn_convolution_relu", "cudnn_convolution_add_relu"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}
# Those whose result's shape, or whose result on the host, depends on values.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "nms"}
_WAITING |= {"_unique", "_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors"}
# Those in which a CPU tensor without dimensions does not pass for a number.
_NO_HOST_SCALARS = {"cat", "stack", "_fused_adam_", "_fused_adamw_"}


def _check_types(name: str, named: dict[str, Any], tensors: list[Tensor]) -> None:
    """What CUDA's kernels refuse, although the CPU's, or ours in float32, would not."""
    dtypes = {tensor.dtype for tensor in tensors}
    if name in _PRODUCTS or name == "native_layer_norm":
        if len(dtypes) > 1:
            raise RuntimeError(f"{name} expected one type, but found {sorted(map(str, dtypes))}")
        if not tensors[0].is_floating_point() and not tensors[0].is_complex():
            raise NotImplementedError(f'"{name}_cuda" not implemented for {tensors[0].dtype}')
    if name.startswith("_fused_adam"):
        lists = (named[key] for key in ("self", "grads", "exp_avgs", "exp_avg_sqs"))
        for group in zip(*lists, strict=True):
            strides = {
                tuple(s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1) for t in group
            }
            if len(strides) > 1 or len({tensor.dtype for tensor in group}) > 1:
                raise RuntimeError("params, grads and moments must have same dtype and layout")


def _check_devices(name: str, named: dict[str, Any], stream: Stream) -> None:
    for key, value in named.items():
        if isinstance(value, torch.Generator):
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        for tensor in tensors_in(value):
            if key == "indices" and name in _INDEXING:
                if not tensors_in(named["self"])[0].is_cuda and tensor.is_cuda:
                    raise RuntimeError("indices should be either on cpu or on the same device")
                if not tensor.is_cuda or tensor.dtype == torch.bool:
                    host_waits("mask" if tensor.is_cuda else "host index", stream.clock)
            elif tensor.device != stream.device:
                is_number = tensor.is_cpu and not tensor.ndim and key not in ("out", "index")
                if not is_number or (name in _NO_HOST_SCALARS and key != "lr"):
                    raise RuntimeError(
                        "Expected all tensors to be on the same device, but found at least two "
                        f"devices, {stream.device} and {tensor.device}! ({key} of {name})"
                    )
                if key == "self" and name.endswith("_"):
                    raise RuntimeError(f"{name} cannot write a CUDA result into a CPU tensor")


def _tf32(tensor: Tensor) -> Tensor:
    if tensor.dtype != torch.float32 or tensor.ndim < 3:
        return tensor
    return ((tensor.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


def _product(kernel: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
    """As tensor cores do it: rounded operands, sums in float32, and a rounded result."""
    dtype = args[0].dtype
    if "convolution" in name:
        shapes["convolution"].add((name, dtype, args[0].shape, args[1].shape))
    if dtype in _HALVES and "out" not in kwargs:
        return map_tensors(
            lambda t: t.to(dtype), kernel(*map_tensors(Tensor.float, args), **kwargs)
        )
    may_round = machine.capability >= (8, 0) and torch.backends.cudnn.allow_tf32
    if may_round and "convolution" in name:
        args = map_tensors(_tf32, args)
    return kernel(*args, **kwargs)


def _convolution_add_relu(
    maps: Tensor, weight: Tensor, summand: Tensor | None, alpha: float | None, *rest: Any
) -> Tensor:
    result = functional.conv2d(maps, weight, *rest)
    if summand is not None:
        if summand.shape != result.shape:
            raise RuntimeError("cuDNN error: CUDNN_STATUS_BAD_PARAM")
        result += summand * (1 if alpha is None else alpha)
    return result.relu_()


def _softmax(kernel: Callable[..., Tensor], x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return kernel(x.float() if half_to_float else x, dim, False)


def _softmax_backward(
    kernel: Callable[..., Tensor], gradient: Tensor, output: Tensor, dim: int, dtype: torch.dtype
) -> Tensor:
    return kernel(gradient, output, dim, gradient.dtype).to(dtype)


def _host_kernel(operator: Any, name: str) -> Callable[..., Any]:
    """What stands in for a CUDA kernel."""
    kernel: Callable[..., Any] = operator
    if name == "cudnn_convolution_add_relu":
        kernel = _convolution_add_relu
    elif name == "cudnn_convolution_relu":
        kernel = lambda x, w, *rest: _convolution_add_relu(x, w, None, None, *rest)  # noqa: E731
    elif name in ("_softmax", "_log_softmax"):
        kernel = partial(_softmax, operator)
    elif name in ("_softmax_backward_data", "_log_softmax_backward_data"):
        kernel = partial(_softmax_backward, operator)
    return partial(_product, kernel, name) if name in _PRODUCTS else kernel


def _cuda_kernel(operator: Any) -> Callable[..., Any]:
    schema, name = operator._schema, operator.overloadpacket.__name__
    names = [argument.name for argument in schema.arguments]
    writes = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    kernel, is_random = (
        _host_kernel(operator, name),
        torch.Tag.nondeterministic_seeded in operator.tags,
    )

    def call(*args: Any, **kwargs: Any) -> Any:
        named = dict(zip(names, args, strict=False)) | kwargs
        tensors = tensors_in(list(named.values()))
        ours = [tensor for tensor in tensors if tensor.is_cuda]
        device: Any = kwargs.get("device") or (ours[0].device if ours else None)
        stream = current_stream(device if device is None or device.type == "cuda" else None)
        if not kwargs.get("device"):
            _check_devices(name, named, stream)
            _check_types(name, named, tensors)
        else:
            kwargs["device"] = CPU if device.type == "cuda" else device
        if name.endswith("_like") or name.startswith("new_"):
            ours = []  # only their shapes are read
        written = tensors_in([named.get(key) for key in writes])
        if name.startswith("_fused_adam"):
            for tensor in written:
                block_of(tensor).lasting = True
        if machine.capability < _OLDEST_CAPABILITY and "empty" not in name:
            raise torch.AcceleratorError(_NO_KERNEL)
        launch(stream, ours, written)
        if name in _WAITING or (name == "repeat_interleave" and not kwargs.get("output_size")):
            host_waits(name.replace("_local_scalar_dense", "item"), stream.clock)

        # A graph keeps a host's number as it was at the capture.
        twins = {id(t): on_host(t) if t.is_cuda else t.clone() for t in tensors}
        host_args, host_kwargs = map_tensors(lambda t: twins[id(t)], (args, kwargs))
        try:
            with generators[stream.device.index].drawing() if is_random else nullcontext():
                result = run_kernel(stream, kernel, host_args, host_kwargs)
        except (IndexError, RuntimeError) as error:
            if "out of" in str(error) and "index" in str(error).lower() and name != "select":
                note_hazard(
                    f"{name} would trip a device-side assert, which ends the process's CUDA"
                )
            raise
        if device is not None and device.type != "cuda":
            return result
        originals = {id(twins[id(tensor)]): tensor for tensor in written}

        def returned(twin: Tensor) -> Tensor:
            if (tensor := originals.get(id(twin))) is None:
                if any(twin.untyped_storage() is t.untyped_storage() for t in twins.values()):
                    twin = run_kernel(stream, Tensor.clone, (twin,), {})
                tensor = on_device(twin, stream)
                if "empty" not in name and not stream.graph:
                    block_of(tensor).written = stream.id, stream.clock[stream.id]
            elif (twin.shape, twin.data_ptr()) != (tensor.shape, tensor.data_ptr()):  # resized
                tensor.data = on_device(twin, stream)
            return tensor

        return map_tensors(returned, result)

    return call


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """torch's choice among its kernels would ask the driver."""
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype")
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(
            ~attn_mask, -torch.inf
        )
    if attn_mask is not None and attn_mask.dtype != query.dtype:
        raise RuntimeError("invalid dtype for bias - should match query's dtype")
    prefers_cudnn = machine.capability >= (9, 0) and torch.backends.cuda.cudnn_sdp_enabled()
    if prefers_cudnn and query.dtype in _HALVES:
        shapes["attention"].add((query.shape, key.shape, attn_mask is None, query.requires_grad))
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    result: Tensor = torch.ops.aten._scaled_dot_product_attention_math(*arguments, **options)[0]
    return result


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _gru_cell(
    x: Tensor, h: Tensor, state: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    x_reset, x_keep, x_new = _biased(x, x_bias).chunk(3, 1)
    h_reset, h_keep, h_new = _biased(h, h_bias).chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new + (x_keep + h_keep).sigmoid() * (state - new), new


def _lstm_cell(
    x: Tensor, h: Tensor, cell: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    admit, keep, new, show = (_biased(x, x_bias) + _biased(h, h_bias)).chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, new


def as_cudnn(layer: Callable[..., Any]) -> Callable[..., Any]:
    """The two ways in which cuDNN's recurrent layers differ from torch's own."""

    def refuse(_: Tensor) -> None:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    def call(*args: Any) -> Any:
        if not args[0].is_cuda:
            return layer(*args)
        is_packed = isinstance(args[3], list | tuple)
        if is_packed and args[1].is_cuda:
            raise RuntimeError("batch_sizes tensor should be on CPU")
        if torch.is_autocast_enabled("cuda"):  # whatever type was asked for
            args = map_tensors(lambda t: t.half() if t.is_floating_point() else t, args)
        with torch.autocast("cuda", enabled=False):
            result = layer(*args)
        if result[0].requires_grad and not args[7 if is_packed else 6]:
            result[0].register_hook(refuse)
        return result

    return call


_COMPOSED = {
    "scaled_dot_product_attention": _attention,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_lstm_cell": _lstm_cell,
}
# These only change how memory is seen, so torch's own kernels serve.
_UNTOUCHED = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_", "is_set_to"}
_UNTOUCHED |= {
    "is_same_size",
    "is_pinned",
    "_pin_memory",
    "record_stream",
    "_has_same_storage_numel",
}
_registered: set[str] = set()


def _locked(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with lock, plainly():
            return kernel(*args, **kwargs)

    return call


def replace_kernels() -> None:
    """Of every operator so far that has a CUDA kernel, or one for all devices."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for full in sorted(set(torch._C._dispatch_get_all_op_names()) - _registered):
        _registered.add(full)
        space, _, rest = full.partition("::")
        name, _, overload = rest.partition(".")
        if space not in ("aten", "torchvision") or name in _UNTOUCHED:
            continue
        if library.ns != space:
            _libraries.append(library := torch.library.Library(space, "IMPL"))
        if name in _COMPOSED and not overload:
            library.impl(rest, _COMPOSED[name], "AutogradCUDA")
            library.impl(rest, _COMPOSED[name], "CUDA")
        elif name in ("copy_", "_to_copy") and not overload:
            library.impl(rest, _locked(copy if name == "copy_" else to_copy), "CUDA")
        elif has(full, "CUDA") or has(full, "CompositeExplicitAutograd"):
            operator = getattr(getattr(getattr(torch.ops, space), name), overload or "default")
            is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
            if not is_view or name.startswith("resize"):
                library.impl(rest, _locked(_cuda_kernel(operator)), "CUDA")
