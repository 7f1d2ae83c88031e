"""Rewrites a network for inference: each convolution absorbs its batch norm, sum and ReLU."""

import inspect
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import fx, nn
from torch.nn import functional

from reelcache.extract.engine.convolution import FusedConvolution
from reelcache.extract.engine.device import Kernels

_Build: TypeAlias = Callable[[Any, Any, bool], FusedConvolution]  # from a layer, norm and ReLU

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
    module: nn.Module, kernels: Kernels, channels_last: bool = True
) -> dict[nn.Module, fx.GraphModule]:
    """The largest parts of `module` whose code does not branch on its input, each rewritten.

    It must be in evaluation mode, and is left as it is.
    """
    if not _holds_convolution(module):
        return {}
    if traced := _traced(module):
        _rewrite(traced, partial(FusedConvolution, kernels=kernels, channels_last=channels_last))
        return {module: traced}
    return {
        part: fused
        for child in module.children()
        for part, fused in fused_parts(child, kernels, channels_last).items()
    }


def _traced(module: nn.Module) -> fx.GraphModule | None:
    if type(module) in _CONVOLUTIONS:
        return None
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
    if layer.padding_mode != "zeros" or isinstance(layer.padding, str):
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
