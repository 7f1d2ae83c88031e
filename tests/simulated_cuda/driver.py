"""Puts the simulation in the place of all that would ask the driver."""

import atexit
import ctypes
import sys
import warnings
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._device import _device_constructors

from tests.simulated_cuda.graphs import CUDAGraph
from tests.simulated_cuda.kernels import as_cudnn, replace_kernels
from tests.simulated_cuda.memory import (
    allocated,
    block_of,
    pin,
    pinnable_empty,
    pinned_storage,
)
from tests.simulated_cuda.state import (
    machine,
    totals,
)
from tests.simulated_cuda.streams import (
    Event,
    OnDevice,
    Stream,
    current_stream,
    default_stream,
    device_index,
    generators,
    seed_all,
    set_device,
    set_stream,
    sync_debug,
    synchronize,
    this_thread,
)

_TORCH = "2.14"  # whose private parts this leans on; .ci/run installs it


def _properties(device: Any = None) -> SimpleNamespace:
    return SimpleNamespace(
        name="Simulated GPU",
        total_memory=machine.memory,
        major=machine.capability[0],
        minor=machine.capability[1],
        multi_processor_count=132,
        gcnArchName="",
    )


def _replace_driver() -> None:
    """All of `torch.cuda` that would ask the driver."""

    def nothing(*_: Any, **__: Any) -> None:
        pass

    def is_bf16_supported(including_emulation: bool = True) -> bool:
        return including_emulation or machine.capability >= (8, 0)

    replacements: dict[str, Any] = {
        "Stream": Stream,
        "Event": Event,
        "CUDAGraph": CUDAGraph,
        "graph": CUDAGraph.capturing,
        "graph_pool_handle": count().__next__,
        "is_current_stream_capturing": lambda: current_stream().is_capturing(),
        "device": OnDevice,
        "current_stream": current_stream,
        "default_stream": default_stream,
        "set_stream": set_stream,
        "synchronize": synchronize,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_bf16_supported": is_bf16_supported,
        "device_count": lambda: machine.devices,
        "current_device": lambda: this_thread.device,
        "set_device": set_device,
        "get_device_properties": _properties,
        "mem_get_info": lambda device=None: (
            machine.memory - allocated[device_index(device)],
            machine.memory,
        ),
        "memory_allocated": lambda device=None: allocated[device_index(device)],
        "memory_reserved": lambda device=None: allocated[device_index(device)],
        "max_memory_allocated": lambda device=None: totals["peak MB"] << 20,
        "get_sync_debug_mode": lambda: sync_debug.mode,
        "set_sync_debug_mode": lambda mode: setattr(
            sync_debug, "mode", {"error": 2}.get(mode, mode)
        ),
        "default_generators": generators,
        "manual_seed": lambda seed: generators[device_index()].manual_seed(seed),
        "manual_seed_all": seed_all,
        "get_rng_state": lambda device=None: generators[device_index(device)].get_state(),
        "set_rng_state": lambda state, device=None: generators[device_index(device)].set_state(
            state
        ),
        **dict.fromkeys(("_lazy_init", "init", "empty_cache", "reset_peak_memory_stats"), nothing),
    }
    vars(torch.cuda).update(replacements)
    vars(torch.accelerator).update(
        # Copies, since dynamo wants these apart from torch.cuda's.
        {n: partial(replacements[n]) for n in ("current_stream", "synchronize", "set_stream")},
        current_accelerator=lambda check_available=False: torch.device("cuda"),
        current_device_index=lambda: this_thread.device,
    )


_no = ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: False)
_hook_table = (ctypes.c_void_p * 128)()


def _deny_contexts() -> None:
    """Autograd asks the driver whether a device has a context, and Python has no say in that.

    So `at::CUDAHooksInterface` gets a copy of its table of methods, with that one replaced.
    """
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    (get_hooks := library._ZN2at6detail12getCUDAHooksEv).restype = ctypes.c_void_p
    table, header = ctypes.c_void_p.from_address(get_hooks()), 2 * ctypes.sizeof(ctypes.c_void_p)
    assert table.value
    ctypes.memmove(_hook_table, table.value - header, ctypes.sizeof(_hook_table))
    # After the header, two destructors, `isBuilt` and `isAvailable`: AcceleratorHooksInterface.h.
    _hook_table[6] = ctypes.cast(_no, ctypes.c_void_p)
    atexit.register(setattr, table, "value", table.value)  # its destructor outlives our copy
    table.value = ctypes.addressof(_hook_table) + header


def obstacle() -> str | None:
    """Why the simulation cannot run here, if it cannot."""
    if not torch.__version__.startswith(f"{_TORCH}."):
        return f"the simulated CUDA device needs torch {_TORCH}, and this is {torch.__version__}"
    if sys.platform != "linux" or not torch.backends.cuda.is_built():
        return "the simulated CUDA device needs a CUDA build of torch, on Linux"
    if torch.cuda.is_available():
        return "the simulated CUDA device needs a machine without a GPU"
    return None


def install() -> None:
    """Makes this process see the simulated devices. It cannot be undone."""
    if reason := obstacle():
        raise RuntimeError(reason)
    with suppress(ImportError):
        import torchvision  # noqa: F401  so that its operators exist
    torch._C._ensureCUDADeviceGuardSet()  # guards that do nothing, as fake tensors have them
    _deny_contexts()
    torch.autograd.set_multithreading_enabled(False)
    torch.backends.cudnn.enabled = False  # for good, or composite operators would ask the driver
    torch._C._set_cudnn_enabled = lambda enabled: None
    _replace_driver()
    with warnings.catch_warnings(action="ignore"):  # that kernels are overridden
        replace_kernels()
    _device_constructors()  # `with torch.device(...)` must remember the original
    torch.empty = pinnable_empty
    for name in ("gru", "lstm"):
        setattr(torch._VF, name, as_cudnn(getattr(torch._VF, name)))
    methods = {
        "pin_memory": lambda tensor: pin(tensor.clone()),
        "is_pinned": lambda tensor: pinned_storage(tensor) is not None,
        "record_stream": lambda tensor, stream: block_of(tensor).recorded.add(stream),
    }
    for name, method in methods.items():
        setattr(Tensor, name, method)
    torch.compile = partial(torch.compile, backend="eager")
