"""A convolution with its batch norm folded in, run by the fastest kernel for its device."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from reelcache.extract.engine.device import Kernels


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
        self.stride, self.padding, self.dilation = layer.stride, layer.padding, layer.dilation
        self.groups, self.relu, self.kernels = layer.groups, relu, kernels
        self.overwrites_summand = False  # saves filling fresh memory, where nothing reads it later
        self._reordered: dict[torch.dtype, Tensor] = {}  # the weight, as oneDNN wants it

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
        if maps.dtype not in self._reordered:
            reordered = kernels._reorder_convolution_weight(self.weight, *geometry, maps.shape)
            self._reordered[maps.dtype] = reordered
        operands = (self._reordered[maps.dtype], self.bias, *geometry)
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
