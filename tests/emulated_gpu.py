"""A GPU without the hardware: tensors that report `cuda:0` or `mps`, over real data on the CPU.

PyTorch's autocast rules for CUDA apply to them, and the mistakes that a real device punishes raise here too: mixing
devices, `.numpy()`, and exceeding the memory. Host syncs are counted. For `mps`, its known limits raise as well.
`emulate` changes the process for good, so `call_on` runs a function in a new one. Nothing here imports anysize.
"""

import contextlib
import gc
import multiprocessing
import os
import pkgutil
import traceback
import weakref
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
import torch._dynamo  # Its import inspects the functions that are replaced below.
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

CUDA = torch.device("cuda", 0)
SYNCING = {"_local_scalar_dense", "nonzero", "_unique2", "unique_dim", "masked_select", "bincount", "equal", "nms"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
MPS_NEEDS_CONTIGUOUS = {"native_batch_norm_backward", "avg_pool2d_backward", "max_pool2d_with_indices_backward"}
"""Their gradients are wrong, or abort the process, for other layouts (pytorch issues 175189 and 175190)."""


class Card(NamedTuple):
    name: str = "NVIDIA GeForce RTX 3060"
    gigabytes: float = 12
    capability: tuple[int, int] = (8, 6)
    kind: str = "cuda"


MAC = Card("Apple M1", 16, kind="mps")
state = SimpleNamespace(card=Card(), syncs=Counter(), used=0, peak=0, limit=None, storages=set(), corrupt=None)
"""`syncs` counts by source line. `corrupt(name, results)` may alter results, as a faulty driver does."""
state.in_backward = False


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, data):
        layout = {"strides": data.stride(), "storage_offset": data.storage_offset(), "dtype": data.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, data.shape, **layout, device=CUDA, dispatch_device=True)
        tensor.host = data
        count_memory(data.untyped_storage())
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})

    device = property(lambda self: torch.device(state.card.kind, 0))
    is_cuda = property(lambda self: state.card.kind == "cuda")
    is_mps = property(lambda self: state.card.kind == "mps")

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError(f"can't convert {self.device} device type tensor to numpy")

    def __repr__(self):
        return f"DeviceTensor({self.host})"


def tree_leaves(tree):
    """torch's own tree functions know many more containers, and would take a third of a run's time."""
    if isinstance(tree, (list, tuple, dict)):
        return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in tree_leaves(item)]
    return [tree]


def tree_map(function, tree):
    if isinstance(tree, dict):
        return {key: tree_map(function, item) for key, item in tree.items()}
    if isinstance(tree, (list, tuple)):
        return type(tree)([tree_map(function, item) for item in tree])
    return function(tree)


def count_memory(storage):
    def free(key, size):
        state.storages.discard(key)
        state.used -= size

    if storage._cdata not in state.storages:
        if state.used + storage.nbytes() > (state.limit or state.card.gigabytes * 1e9):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        state.storages.add(storage._cdata)
        state.used += storage.nbytes()
        state.peak = max(state.peak, state.used)
        weakref.finalize(storage, free, storage._cdata, storage.nbytes())


def count_sync():
    places = ((frame.f_code.co_filename.replace("\\", "/"), line) for frame, line in traceback.walk_stack(None))
    state.syncs[next((f"{Path(file).name}:{line}" for file, line in places if "/anysize/" in file), "outside")] += 1


def check_devices(name, args, kwargs):
    """Raise if tensors of both devices meet where PyTorch does not allow it, and count the syncs."""
    if name in ("copy_", "_to_copy"):
        source = isinstance(args[name == "copy_"], DeviceTensor)
        target = kwargs.get("device") or args[0].device
        non_blocking = kwargs.get("non_blocking") or args[2:] == (True,)
        if source != (target.type != "cpu") and (source or not non_blocking):
            count_sync()
        return
    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
    if name in INDEXING:
        indices = [index for index in args[1] if index is not None]
        if not isinstance(args[0], DeviceTensor):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
        fills = name != "index" and args[2].ndim == 0
        for index in indices:
            if not isinstance(index, DeviceTensor) or (index.dtype == torch.bool and not fills):
                count_sync()
        tensors = [tensor for tensor in tensors if not any(tensor is index for index in indices)]
    if any(not isinstance(tensor, DeviceTensor) and tensor.ndim for tensor in tensors):
        raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found cuda:0 and cpu")
    if name in SYNCING:
        count_sync()


def check_mps(name, args, results):
    if any(isinstance(value, torch.Tensor) and value.dtype == torch.float64 for value in tree_leaves(results)):
        raise TypeError(f"{name}: the MPS framework doesn't support float64")
    if name in MPS_NEEDS_CONTIGUOUS and not args[1].is_contiguous():
        raise RuntimeError(f"{name} is wrong on MPS for an input that is not contiguous")
    if "adaptive" in name and "backward" not in name:
        pairs = list(zip(args[0].shape[-2:], args[1], strict=True))
        if any(max(pair) % min(pair) for pair in pairs):
            raise RuntimeError("Adaptive pool MPS: input sizes must be divisible by output sizes")


def dispatch(func, args, kwargs):
    # The autograd engine needs real streams for a gradient on a GPU, so it is told that they are on the CPU.
    in_engine = state.in_backward and not torch.is_grad_enabled()
    if func is torch.ops.prim.device.default:
        return torch.device("cpu") if in_engine else CUDA
    name, target = func.overloadpacket.__name__, kwargs.get("device")
    has_device_input = any(isinstance(value, DeviceTensor) for value in tree_leaves((args, kwargs)))
    on_device = has_device_input if target is None else target.type == "cuda"
    on_device |= in_engine and (has_device_input or target is not None)
    if not (has_device_input or on_device):
        return func(*args, **kwargs)
    if (has_device_input or name == "_to_copy") and not in_engine:
        check_devices(name, args, kwargs)
    if name == "_to_copy":
        kwargs = kwargs | {"non_blocking": False}

    def unwrap(value):
        if isinstance(value, DeviceTensor):
            return value.host
        return torch.device("cpu") if isinstance(value, torch.device) and value.type == "cuda" else value

    host_args, host_kwargs = tree_map(unwrap, (args, kwargs))
    if name in ("native_layer_norm", "native_group_norm", "convolution", "convolution_backward", "mm", "addmm", "bmm"):
        results = in_float32(func, host_args, host_kwargs)
    else:
        results = func(*host_args, **host_kwargs)
    if on_device and state.card.kind == "mps":
        check_mps(name, host_args, results)
    if on_device and state.corrupt is not None:
        results = state.corrupt(name, results)
    if not on_device or (name == "copy_" and not isinstance(args[0], DeviceTensor)):
        return args[0] if name == "copy_" else results
    wrapped = tree_map(lambda value: DeviceTensor(value) if isinstance(value, torch.Tensor) else value, results)
    return wrapped if results is None else return_and_correct_aliasing(func, args, kwargs, wrapped)


def in_float32(func, args, kwargs):
    """Accumulate in float32 and round the result, as a GPU does. A CPU's half-precision loops are far slower."""
    dtype = args[0].dtype
    if dtype not in (torch.float16, torch.bfloat16):
        return func(*args, **kwargs)

    def cast(tree, source, target):
        return tree_map(lambda item: item.to(target) if getattr(item, "dtype", None) == source else item, tree)

    return cast(func(*cast(args, dtype, torch.float32), **kwargs), torch.float32, dtype)


class Factories(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


class Functions(TorchFunctionMode):
    """Replaces what asks the driver before it is dispatched. This build knows no `mps`, so it is `cuda` underneath."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def rename(value):
            return CUDA if isinstance(value, torch.device) and value.type == "mps" else value

        args, kwargs = [rename(value) for value in args], {key: rename(value) for key, value in (kwargs or {}).items()}
        if func is torch.nn.functional.scaled_dot_product_attention and isinstance(args[0], DeviceTensor):
            return attention(*args, **kwargs)
        if func is torch.Tensor.new_tensor and isinstance(args[0], DeviceTensor):
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(CUDA)
        if func in (torch.Tensor.backward, torch.autograd.grad) and isinstance(tree_leaves(args)[0], DeviceTensor):
            with patch.object(state, "in_backward", True), torch.no_grad():
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def attention(query, key, value, attn_mask=None, dropout_p=0.0, scale=None):
    logits = query @ key.transpose(-1, -2) * (scale or query.shape[-1] ** -0.5)
    if attn_mask is not None:
        logits = logits.masked_fill(~attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else logits + attn_mask
    return torch.nn.functional.dropout(logits.softmax(-1), dropout_p).to(value.dtype) @ value


def report_card(card):
    """Make `torch.cuda` or `torch.mps` describe `card`. Returns what was replaced, as (owner, name, value)."""
    total = int(card.gigabytes * 1e9)
    properties = SimpleNamespace(name=card.name, total_memory=total, major=card.capability[0], minor=card.capability[1])
    answers = {
        "is_available": card.kind == "cuda",
        "device_count": int(card.kind == "cuda"),
        "current_device": 0,
        "get_device_name": card.name,
        "get_device_capability": card.capability,
        "get_device_properties": properties,
        "get_arch_list": ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"],
        "is_bf16_supported": True,
        "get_per_process_memory_fraction": 1.0,
        "is_current_stream_capturing": False,
    }
    answers |= dict.fromkeys(("_lazy_init", "synchronize", "empty_cache", "set_device", "manual_seed_all"))
    answers["set_per_process_memory_fraction"] = None
    changes = [(torch.cuda, name, lambda *_, answer=answer, **__: answer) for name, answer in answers.items()]
    return [
        *changes,
        (torch.cuda, "mem_get_info", lambda *_: (total - state.used, total)),
        (torch.cuda, "memory_allocated", lambda *_: state.used),
        (torch.cuda, "memory_reserved", lambda *_: state.used),
        (torch.cuda, "device", lambda *_: contextlib.nullcontext()),
        (torch.backends.mps, "is_available", lambda: card.kind == "mps"),
        (torch.backends.mps, "get_name", lambda: card.name),
        (torch.mps, "recommended_max_memory", lambda: total * 2 // 3),
        (torch.mps, "synchronize", lambda: None),
        (torch.mps, "empty_cache", lambda: None),
    ]


def emulate(card):
    state.card = card
    for owner, name, value in report_card(card):
        setattr(owner, name, value)
    torch.Tensor.pin_memory = lambda self, *_: self
    torch.Tensor.is_pinned = lambda self, *_: False
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    # Autograd asks the driver for the streams of "the accelerator". With another one named, it leaves CUDA alone.
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("placeholder")
    torch.backends.cudnn.enabled = False
    torch.autograd.set_multithreading_enabled(False)
    Factories().__enter__()
    Functions().__enter__()


def _emulate_and_call(card, name, arguments, cwd):
    gc.freeze()
    os.chdir(cwd or ".")
    emulate(card)
    return pkgutil.resolve_name(name)(*arguments)


def call_on(card, function, *arguments, cwd=None):
    """Return `function(*arguments)` from a new process that has `card`."""
    if torch.version.cuda is None or torch.cuda.is_available() or not hasattr(torch._C, "_ensureCUDADeviceGuardSet"):
        pytest.skip("emulation needs a CUDA build of PyTorch on a machine without a GPU")
    context = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
    context.set_forkserver_preload(["pytest", "torch._dynamo"])  # They are then imported once for all calls.
    # The function goes by name, so that its module is imported only once the card is in place.
    name = f"{function.__module__}:{function.__name__}"
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_emulate_and_call, card, name, arguments, cwd).result()
