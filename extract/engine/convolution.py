"""A convolution with its batch norm folded in, run by the fastest kernel for its device."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from reelcache.extract.engine import winograd


class FusedConvolution(nn.Module):
    """relu(norm(convolution(maps)) + summand), on maps with their channels last in memory."""

    weight: Tensor
    bias: Tensor

    def __init__(self, layer: Any, norm: Any, relu: bool, device: torch.device) -> None:
        super().__init__()
        weight = layer.weight.detach()
        bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach()
        if norm is not None:
            gain = norm.weight * (norm.running_var + getattr(norm, "eps", 1e-5)).rsqrt()
            weight = weight * gain.view(-1, *[1] * (weight.ndim - 1))
            bias = (bias - norm.running_mean) * gain + norm.bias
        self.layout = torch.channels_last if weight.ndim == 4 else torch.channels_last_3d
        self.register_buffer("weight", weight.contiguous(memory_format=self.layout))
        self.register_buffer("bias", bias)
        self.stride, self.padding, self.dilation = layer.stride, layer.padding, layer.dilation
        self.groups, self.relu = layer.groups, relu
        self.overwrites_summand = False  # saves filling fresh memory, where nothing reads it later
        self._on_onednn = device.type == "cpu" and torch.backends.mkldnn.is_available()
        self._by_winograd = device.type == "cpu" and winograd.suits(layer)
        self._prepared: Tensor | None = None  # the weight, as this layer's CPU kernel wants it

    def forward(self, maps: Tensor, summand: Tensor | None = None) -> Tensor:
        if self._by_winograd:
            if self._prepared is None:
                self._prepared = winograd.transform_weight(self.weight)
            result = winograd.convolve(maps, self._prepared, self.bias)
        elif self._on_onednn:
            return self._onednn(maps.contiguous(memory_format=self.layout), summand)
        else:
            convolve = functional.conv2d if maps.ndim == 4 else functional.conv3d
            geometry = (self.stride, self.padding, self.dilation, self.groups)
            result = convolve(maps, self.weight, self.bias, *geometry)
        return self._finished(result, summand)

    def _finished(self, result: Tensor, summand: Tensor | None) -> Tensor:
        if summand is not None:
            result = result + summand
        return result.relu_() if self.relu else result

    def _onednn(self, maps: Tensor, summand: Tensor | None) -> Tensor:
        """The operators that torch.compile emits for a CPU, without its minute of compiling."""
        kernels = torch.ops.mkldnn
        geometry = (self.padding, self.stride, self.dilation, self.groups)
        if self._prepared is None:
            self._prepared = kernels._reorder_convolution_weight(self.weight, *geometry, maps.shape)
        operands = (self._prepared, self.bias, *geometry)
        result: Tensor
        if summand is None:
            activation = "relu" if self.relu else "none"
            result = kernels._convolution_pointwise(maps, *operands, activation, [], "")
        elif summand.shape == self._result_shape(maps):
            summand = summand.contiguous(memory_format=self.layout)
            adding: tuple[Any, ...] = ("add", 1.0, "relu" if self.relu else None, [], "")
            if self.overwrites_summand:
                result = kernels._convolution_pointwise_.binary(summand, maps, *operands, *adding)
            else:
                result = kernels._convolution_pointwise.binary(maps, summand, *operands, *adding)
        else:  # the sum broadcasts
            result = kernels._convolution_pointwise(maps, *operands, "none", [], "")
            result = self._finished(result, summand)
        return result

    def _result_shape(self, maps: Tensor) -> tuple[int, ...]:
        axes = (maps.shape[2:], self.weight.shape[2:], self.padding, self.dilation, self.stride)
        sides = [
            (side + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
            for side, kernel, padding, dilation, stride in zip(*axes, strict=True)
        ]
        return len(maps), len(self.weight), *sides
