"""Operators of the stand-in device: the CPU's kernels, on the same memory under the CPU's name."""

import ctypes
from functools import partial

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._pytree import tree_map

from torch_neuronx import runtime

_DL_CPU, _DL_EXTENSION = 1, 12  # DLPack's device types
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
_PRODUCTS = ("linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "conv1d", "conv2d", "scaled_dot_product_attention")
_libraries = []


def _relabel(tensor, kind, index):
    """The same memory as a tensor of another device. A DLTensor starts with a pointer and then the device."""
    capsule = torch.utils.dlpack.to_dlpack(tensor.detach())
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )(capsule, b"dltensor")
    (ctypes.c_int32 * 2).from_address(address + 8)[:] = kind, index
    return torch._C._from_dlpack(capsule)


def on_host(tensor):
    return _relabel(tensor, _DL_CPU, 0)


def _on_device(tensor):
    if tensor.dtype == torch.float64:
        raise RuntimeError("a float64 tensor would silently be computed as float32")
    return _relabel(tensor, _DL_EXTENSION, runtime.start())


def _is_neuron(value):
    return isinstance(value, torch.Tensor) and value.device.type == "neuron"


def _run(operator, *args, **kwargs):
    name, originals = operator._schema.name.removeprefix("aten::"), {}

    def lower(value):
        if isinstance(value, torch.device) and value.type == "neuron":
            runtime.set_device(value)
            return torch.device("cpu")
        if _is_neuron(value):
            alias = on_host(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype)
            originals[id(alias)] = value, alias
            return alias
        if (
            isinstance(value, torch.Tensor)
            and value.dim()
            and name != "copy_"
            and not name.startswith(("index", "_index"))
        ):
            raise RuntimeError(f"{name} mixes neuron and {value.device} tensors")
        return value

    def lift(value):
        if not isinstance(value, torch.Tensor):
            return value
        return originals[id(value)][0] if id(value) in originals else _on_device(value)

    lowered, named = tree_map(lower, (args, kwargs))
    if torch.Tag.nondeterministic_seeded in operator.tags:
        with torch.random.fork_rng([], device_type="cpu"):
            torch.set_rng_state(runtime.generator.get_state())
            result = operator(*lowered, **named)
            runtime.generator.set_state(torch.get_rng_state())
    else:
        result = operator(*lowered, **named)
    for original, alias in originals.values():
        if alias.shape != original.shape:  # an empty result that the kernel has sized
            original.data = _on_device(alias)
    return args[0] if name == "copy_" else tree_map(lift, result)


def _autocast(operator, *args, **kwargs):
    """Of autocast's rules, only that products get narrow operands."""

    def narrowed(value):
        return (
            value.to(torch.get_autocast_dtype("neuron")) if _is_neuron(value) and value.is_floating_point() else value
        )

    args, kwargs = tree_map(narrowed, (args, kwargs))
    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastPrivateUse1)):
        return operator(*args, **kwargs)


def register():
    fallback, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([fallback, aten])
    fallback.fallback(_run, "PrivateUse1")
    fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _PRODUCTS:
        aten.impl(name, partial(_autocast, getattr(torch.ops.aten, name).default), "AutocastPrivateUse1")
    cpu = DispatchKeySet(DispatchKey.CPU)
    for name in _VIEWS:  # the CPU's kernels for these touch no memory, and keep the device
        view = getattr(torch.ops.aten, name).default
        aten.impl(name, lambda *args, view=view, **kwargs: view.redispatch(cpu, *args, **kwargs), "PrivateUse1")
    # torch has generic kernels for many operators, which come before a fallback and need a real allocator.
    for name in torch._C._dispatch_get_all_op_names():
        short = name.removeprefix("aten::")
        packet, _, overload = short.partition(".")
        if short == name or short in _VIEWS:
            continue
        if short in ("copy_", "convolution", "convolution_backward") or torch._C._dispatch_has_kernel_for_dispatch_key(
            name, "CPU"
        ):
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            aten.impl(short, lambda *args, op=operator, **kwargs: _run(op, *args, **kwargs), "PrivateUse1")
