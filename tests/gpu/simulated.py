"""A second device for machines without one: it computes on the CPU, and is as strict as a GPU.

Its tensors say that they are on `meta`, but hold real values, so whole runs work on it. It raises
`Fault` where CUDA or Apple's MPS would fail, and notes each place where the host would wait.
"""

import contextlib
import traceback
import warnings
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

DEVICE = "meta"
CPU = torch.device("cpu")
# Their result, or its size, depends on values, so the host has to see those.
WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "nms"),
    *("_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors"),
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class Fault(AssertionError):
    """What a real device would refuse."""


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = dict(strides=inner.stride(), storage_offset=inner.storage_offset())
        self = cls._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device=DEVICE, **layout
        )
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _Operations([]).__torch_dispatch__(func, types, args, kwargs)

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, value):
        torch.Tensor.data.__set__(self, value)
        self.inner = value.inner

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise Fault("numpy() on the device")
        return self.detach().cpu().numpy()

    def __repr__(self):
        return f"OnDevice({self.inner!r})"


def _map(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    return type(value)(_map(function, v) for v in value) if type(value) in (list, tuple) else value


def _is_ours(device):
    return device is not None and torch.device(device).type == DEVICE


def _note(waits, what):
    """With the innermost line of selfsup, torchvision or transformers that led here."""
    for frame, line in traceback.walk_stack(None):
        path = frame.f_code.co_filename
        for package in ("/ssl/selfsup/", "/torchvision/", "/transformers/"):
            if package in path:
                return waits.append(f"{path[path.rindex(package) + 1 :]}:{line} {what}")
    return waits.append(what)


def _avoided_on_mps():
    """transformers makes its positions in float64 on any device that is not named mps."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return "build_2d_sinusoidal_position_embedding" in callers


class _Operations(TorchDispatchMode):
    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, wrappers, on_host = kwargs or {}, {}, []

        def unwrap(tensor):
            if isinstance(tensor, OnDevice):
                wrappers[id(tensor.inner)] = tensor
                return tensor.inner
            if tensor.ndim:  # a GPU takes a scalar from the host
                on_host.append(tensor)
            return tensor

        plain, keywords = _map(unwrap, args), {k: _map(unwrap, v) for k, v in kwargs.items()}
        target = kwargs.get("device")
        stays = bool(wrappers) if target is None else _is_ours(target)
        if not (wrappers or stays):
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if name == "copy_":
            stays = isinstance(args[0], OnDevice)
        self._judge(func, name, args, kwargs, stays, bool(wrappers), on_host)
        if target is not None:
            keywords["device"] = CPU
        result = func(*plain, **keywords)
        if not stays:
            return result

        def wrap(tensor):
            if tensor.dtype == torch.float64 and not _avoided_on_mps():
                raise Fault(f"{name} makes float64 on the device")
            known = wrappers.get(id(tensor))
            return OnDevice(tensor) if known is None else known

        if torch.Tag.inplace_view in func.tags:
            return return_and_correct_aliasing(func, args, kwargs, _map(OnDevice, result))
        return _map(wrap, result)

    def _judge(self, func, name, args, kwargs, stays, from_device, on_host):
        if name in ("copy_", "_to_copy"):
            from_device = isinstance(args[name == "copy_"], OnDevice)
            ahead = kwargs.get("non_blocking") or args[2:] == (True,)
            if from_device != stays and not (stays and ahead):
                _note(self.waits, "copy to the device" if stays else "copy to the host")
        elif name in INDEXING and isinstance(args[0], OnDevice):
            indices = [index for index in args[1] if index is not None]
            if any(not any(tensor is index for index in indices) for tensor in on_host):
                raise Fault(f"{name} writes the host's values to the device")
            fills = name != "index" and len(indices) == 1 and args[2].numel() == 1
            if on_host or (not fills and any(index.dtype == torch.bool for index in indices)):
                _note(self.waits, "indexing by a mask, or by the host's indices")
        elif on_host and from_device and not name.endswith("_like"):
            raise Fault(f"{name} mixes the device's tensors with the host's")
        elif kwargs.get("generator") is not None:
            raise Fault(f"{name} draws on the device from the host's generator")
        elif name in WAITING or (
            func is torch.ops.aten.repeat_interleave.Tensor and not kwargs.get("output_size")
        ):
            _note(self.waits, name)


class _Literals(TorchFunctionMode):
    """torch drops Python values that are headed for `meta`, so they go by way of the CPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and _is_ours(kwargs.get("device")):
            if not isinstance(args[0], torch.Tensor):
                return func(*args, **{**kwargs, "device": CPU}).to(DEVICE)
        elif args and isinstance(args[0], OnDevice):
            if func is torch.Tensor.new_tensor and "device" not in kwargs:
                return torch.tensor(args[1], **{"dtype": args[0].dtype, **kwargs}).to(DEVICE)
            if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
                index = args[1] if isinstance(args[1], tuple) else (args[1],)
                listed = (list, range, np.ndarray)
                index = tuple(torch.as_tensor(i) if isinstance(i, listed) else i for i in index)
                args = (args[0], index, *args[2:])
        return func(*args, **kwargs)


@contextlib.contextmanager
def simulated_device():
    """Yields the list in which waits are noted."""
    waits, start_autocast = [], torch.autocast.__init__

    def autocast(self, device_type, *args, **kwargs):
        start_autocast(self, "cpu" if device_type == DEVICE else device_type, *args, **kwargs)

    with (
        warnings.catch_warnings(),
        mock.patch.object(torch.autocast, "__init__", autocast),
        # Under inference mode, operations would arrive undivided and their waits unseen.
        mock.patch.object(torch._C, "_InferenceMode", lambda on: torch.set_grad_enabled(not on)),
        _Literals(),
        _Operations(waits),
    ):
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
        yield waits
