"""Rewrites a network for inference: each convolution absorbs its batch norm, sum and ReLU.

On a CPU, each linear layer absorbs its activation too.
"""

import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from reelcache.extract.engine.device import Kernels
from reelcache.extract.engine.products import ACTIVATIONS, Activation, FusedLinear


class FusedConvolution(nn.Module):
    """relu(norm(convolution(maps)) + summand), in the precision of its weight."""

    weight: Tensor
    bias: Tensor

    def __init__(
        self, layer: Any, norm: Any, relu: bool, kernels: Kernels, channels_last: bool
    ) -> None:
        super().__init__()
        weight = layer.weight.detach()
        bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach()
        if norm is not None:
            gain = norm.weight * (norm.running_var + getattr(norm, "eps", 1e-5)).rsqrt()
            weight = weight * gain.view(-1, *[1] * (weight.ndim - 1))
            bias = (bias - norm.running_mean) * gain + norm.bias
        last = torch.channels_last if weight.ndim == 4 else torch.channels_last_3d
        self.layout = last if channels_last else torch.contiguous_format
        self.register_buffer("weight", weight.contiguous(memory_format=self.layout).detach())
        self.register_buffer("bias", bias)
        self.stride, self.dilation = layer.stride, layer.dilation
        self.padding = (0,) * len(layer.stride) if layer.padding == "valid" else layer.padding
        self.groups, self.relu, self.kernels = layer.groups, relu, kernels
        self.overwrites_summand = False  # saves filling fresh memory, where nothing reads it later
        self._reordered: dict[Any, Tensor] = {}  # the weight, as oneDNN wants it for the last maps

    def forward(self, maps: Tensor, summand: Tensor | None = None) -> Tensor:
        maps = self._conformed(maps)
        # The kernels' sums do not broadcast, and torch 2.10's fail on maps of one position.
        if summand is None or (
            summand.shape == self._result_shape(maps) and max(summand.shape[2:]) > 1
        ):
            # oneDNN has float16 kernels on few processors.
            if self.kernels == "onednn" and maps.dtype != torch.float16:
                return self._onednn(maps, summand)
            is_plain_2d = maps.ndim == 4 and self.groups == 1
            if (
                self.kernels == "cudnn"
                and maps.dtype == torch.float16
                and self.relu
                and is_plain_2d
            ):
                return self._cudnn(maps, summand)
        convolve = functional.conv2d if maps.ndim == 4 else functional.conv3d
        geometry = (self.stride, self.padding, self.dilation, self.groups)
        result = convolve(maps, self.weight, self.bias, *geometry)
        if summand is not None:
            result = result + summand
        return result.relu_() if self.relu else result

    def _conformed(self, maps: Tensor) -> Tensor:
        return maps.to(self.weight.dtype).contiguous(memory_format=self.layout)

    def _cudnn(self, maps: Tensor, summand: Tensor | None) -> Tensor:
        rest = (self.bias, self.stride, self.padding, self.dilation, self.groups)
        if summand is None:
            return torch.cudnn_convolution_relu(maps, self.weight, *rest)
        summand = self._conformed(summand)
        return torch.cudnn_convolution_add_relu(maps, self.weight, summand, 1, *rest)

    def _onednn(self, maps: Tensor, summand: Tensor | None) -> Tensor:
        """The private operators that torch.compile emits for a CPU, without the compiling."""
        kernels = torch.ops.mkldnn
        geometry = (self.padding, self.stride, self.dilation, self.groups)
        if (weight := self._reordered.get(kind := (maps.dtype, maps.shape[2:]))) is None:
            weight = kernels._reorder_convolution_weight(self.weight, *geometry, maps.shape)
            self._reordered = {kind: weight}
        operands = (weight, self.bias, *geometry)
        if summand is None:
            activation = "relu" if self.relu else "none"
            result = kernels._convolution_pointwise(maps, *operands, activation, [], "")
        else:
            summand = self._conformed(summand)
            adding: tuple[Any, ...] = ("add", 1.0, "relu" if self.relu else None, [], "")
            if self.overwrites_summand:
                result = kernels._convolution_pointwise_.binary(summand, maps, *operands, *adding)
            else:
                result = kernels._convolution_pointwise.binary(maps, summand, *operands, *adding)
        return cast(Tensor, result)

    def _result_shape(self, maps: Tensor) -> tuple[int, ...]:
        axes = (maps.shape[2:], self.weight.shape[2:], self.padding, self.dilation, self.stride)
        sides = [
            (side + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
            for side, kernel, padding, dilation, stride in zip(*axes, strict=True)
        ]
        return maps.shape[0], self.weight.shape[0], *sides


_Build: TypeAlias = Callable[[Any, Any, bool], FusedConvolution]  # from a layer, norm and ReLU
_Parts: TypeAlias = Iterator[tuple[nn.Module, nn.Module]]

_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d)
_RELUS = (functional.relu, torch.relu, torch.relu_, "relu")


def _is_norm(module: nn.Module) -> bool:
    """torchvision, transformers and detectron2 each have a frozen batch norm of their own."""
    if type(module) in (nn.BatchNorm2d, nn.BatchNorm3d):
        return bool(module.track_running_stats and module.affine)
    return type(module).__name__.endswith("FrozenBatchNorm2d")


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        """What holds no convolution is called as it is, whatever its code does."""
        return type(m) in _CONVOLUTIONS or not _holds_convolution(m)


def _holds_convolution(module: nn.Module) -> bool:
    return any(type(part) in _CONVOLUTIONS for part in module.modules())


def fused_parts(
    network: nn.Module, kernels: Kernels, channels_last: bool = True
) -> dict[nn.Module, nn.Module]:
    """Parts of `network`, each with what can run in its place.

    It must be in evaluation mode, and is left as it is.
    """
    build = partial(FusedConvolution, kernels=kernels, channels_last=channels_last)
    parts = dict(_convolving_parts(network, build, lone=kernels == "onednn"))
    return parts | dict(_linear_parts(network)) if kernels == "onednn" else parts


def _convolving_parts(module: nn.Module, build: _Build, lone: bool) -> _Parts:
    """The largest whose code does not branch on its input. With `lone`, single layers too."""
    if type(module) in _CONVOLUTIONS:
        if lone and _pads_with_zeros(module):
            yield module, build(module, None, False)
    elif _holds_convolution(module):
        if traced := _traced(module):
            _rewrite(traced, build)
            yield module, traced
        else:
            for child in module.children():
                yield from _convolving_parts(child, build, lone)


def _pads_with_zeros(layer: Any) -> bool:
    return bool(layer.padding_mode == "zeros" and layer.padding != "same")


def _linear_parts(network: nn.Module) -> _Parts:
    """Every linear layer, and the modules that follow one of their own with an activation."""
    for module in network.modules():
        if type(module) is nn.Linear:
            yield module, FusedLinear(module)
        elif nn.Linear in map(type, module.children()) and not _holds_convolution(module):
            traced = _traced(module)
            if traced and _absorb_activations(traced):
                yield module, traced


def _absorb_activations(traced: fx.GraphModule) -> bool:
    """Whether there were any."""
    count = len(traced.graph.nodes)
    for node in list(traced.graph.nodes):
        layer, user = _module_of(node), _sole_user([node])
        if type(layer) is nn.Linear and user and (activation := _activation(_module_of(user))):
            traced.add_submodule(name := f"fused_{node.name}", FusedLinear(layer, activation))
            node.target = name
            user.replace_all_uses_with(node)
            traced.graph.erase_node(user)
    traced.recompile()
    return len(traced.graph.nodes) < count


def _activation(module: nn.Module | None) -> Activation | None:
    """By what it computes, since each library has classes of its own."""
    if module is None or module.state_dict():
        return None
    values = torch.linspace(-100, 100, 1001)
    with suppress(Exception):  # it wants other inputs
        found = module(values.clone())
        return next(each for each in ACTIVATIONS if torch.allclose(each(values), found, atol=1e-5))
    return None


def _traced(module: nn.Module) -> fx.GraphModule | None:
    # Tracing would take every optional argument for given.
    parameters = list(inspect.signature(module.forward).parameters.values())
    if len(parameters) != 1 or parameters[0].kind != inspect.Parameter.POSITIONAL_OR_KEYWORD:
        return None
    try:
        traced = fx.GraphModule(module, _Tracer().trace(module)).eval()
    except Exception:  # the module's own code met a proxy that it could not handle
        return None
    return traced


def _rewrite(traced: fx.GraphModule, build: _Build) -> None:
    for node in list(traced.graph.nodes):
        if type(_module_of(node)) is nn.Identity and node.args:
            node.replace_all_uses_with(node.args[0])
            traced.graph.erase_node(node)
    for node in list(traced.graph.nodes):
        if type(_module_of(node)) in _CONVOLUTIONS:
            _absorb_followers(traced, node, build)
    for node in traced.graph.nodes:
        if isinstance(layer := _module_of(node), FusedConvolution):
            layer.overwrites_summand = _may_overwrite_summand(node)
    traced.delete_all_unused_submodules()
    traced.recompile()


def _absorb_followers(traced: fx.GraphModule, convolution: fx.Node, build: _Build) -> None:
    layer, norm, summand = _module_of(convolution), None, None
    if not _pads_with_zeros(layer):
        return
    chain = [convolution]
    if (node := _sole_user(chain)) and (found := _module_of(node)) and _is_norm(found):
        norm = found
        chain.append(node)
    if (node := _sole_user(chain)) and node.target is operator.add and not node.kwargs:
        others = [argument for argument in node.args if argument is not chain[-1]]
        if len(others) == 1 and isinstance(others[0], fx.Node) and others[0] < convolution:
            summand = others[0]
            chain.append(node)
    node = _sole_user(chain)
    relu = node is not None and (node.target in _RELUS or type(_module_of(node)) is nn.ReLU)
    if node and relu:
        chain.append(node)

    name = f"fused_{convolution.name}"
    traced.add_submodule(name, build(layer, norm, relu))
    with traced.graph.inserting_before(convolution):
        fused = traced.graph.call_module(name, (convolution.args[0], summand))
    chain[-1].replace_all_uses_with(fused)
    for node in reversed(chain):
        traced.graph.erase_node(node)


def _sole_user(chain: list[fx.Node]) -> fx.Node | None:
    """The next step, if nothing else reads the result so far."""
    return next(iter(chain[-1].users)) if len(chain[-1].users) == 1 else None


def _may_overwrite_summand(fused: fx.Node) -> bool:
    """Whether only earlier fused convolutions ever saw it: any other step might keep a view."""
    maps, summand = fused.args
    if not isinstance(summand, fx.Node) or summand is maps:
        return False
    steps = (summand, *summand.users)
    return all(isinstance(_module_of(step), FusedConvolution) and step <= fused for step in steps)


def _module_of(node: fx.Node) -> Any:
    owner = node.graph.owning_module
    return owner.get_submodule(str(node.target)) if owner and node.op == "call_module" else None
