"""Makes extraction on a CPU do all that it does on a GPU."""

from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import torch
from torch.nn import functional

from reelcache.extract.engine import device


def _add_relu(maps, weight, summand, alpha, bias, stride, padding, dilation, groups):
    """A stand-in for cuDNN's kernel, as strict about its operands. torch checks the signature."""
    assert maps.dtype == weight.dtype == bias.dtype
    result = functional.conv2d(maps, weight, bias, stride, padding, dilation, groups)
    if summand is not None:
        assert (summand.shape, summand.dtype) == (result.shape, result.dtype)
        result = result + alpha * summand
    return result.relu()


@cache
def _cudnn_stand_ins():
    library = torch.library.Library("aten", "IMPL")
    library.impl("cudnn_convolution_add_relu", _add_relu, "CPU")
    library.impl(
        "cudnn_convolution_relu", lambda x, w, *rest: _add_relu(x, w, None, None, *rest), "CPU"
    )
    return library


@contextmanager
def gpu_habits_on_a_cpu():
    _cudnn_stand_ins()
    with patch.object(device, "CPU_HABITS", device.GPU_HABITS):
        yield
