"""Reads a DLPack tensor in host memory as a memoryview, without NumPy."""

from __future__ import annotations

import ctypes
import math
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from gocomm import _memory
from gocomm._errors import InvalidArgumentError, UnsupportedError

_HOST_DEVICES = (1, 3, 11)  # the CPU, and memory pinned by CUDA or ROCm
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_OPAQUE_HANDLE, _BOOL = 3, 6
_READ_ONLY, _COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = _memory.python_api("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
_capsule_pointer = _memory.python_api(
    "PyCapsule_GetPointer", c_void_p, ctypes.py_object, ctypes.c_char_p
)


class Export(NamedTuple):
    view: memoryview
    shape: tuple[int, ...]
    dtype: str
    capsule: object  # never marked as consumed, so it frees the tensor when it goes


def on_device(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} is in device memory, which is not supported: copy it to the host"
    )


def _capsule_of(x: Any, name: str) -> object:
    if hasattr(x, "is_neg") and x.is_neg():  # PyTorch would export it with the wrong sign
        raise InvalidArgumentError(f"{name} is negated lazily: pass {name}.resolve_neg()")
    try:
        if x.__dlpack_device__()[0] not in _HOST_DEVICES:
            raise on_device(name)
        if getattr(x, "requires_grad", False):
            x = x.detach()  # PyTorch exports no tensor that autograd tracks
        try:
            return x.__dlpack__(max_version=(1, 0))
        except TypeError:
            return x.__dlpack__()
    except (BufferError, RuntimeError, ValueError) as error:
        raise InvalidArgumentError(f"{name} cannot be exported by DLPack: {error}") from error


def export(x: Any, name: str) -> Export:
    capsule = _capsule_of(x, name)
    label = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, label)
    if label == b"dltensor":
        tensor, readonly = _Tensor.from_address(pointer), False
    elif label == b"dltensor_versioned" and _Versioned.from_address(pointer).major == 1:
        managed = _Versioned.from_address(pointer)
        tensor, readonly = managed.tensor, bool(managed.flags & (_READ_ONLY | _COPIED))
    else:
        raise UnsupportedError(f"{name} has an unknown kind of DLPack capsule")

    itemsize, spare_bits = divmod(tensor.bits * tensor.lanes, 8)
    if spare_bits or itemsize not in _memory.ITEM_SIZES or tensor.code == _OPAQUE_HANDLE:
        raise UnsupportedError(f"{name} has elements of DLPack type {tensor.code}/{tensor.bits}")
    dtype = _TYPE_NAMES.get(tensor.code, f"dlpack{tensor.code}_") + str(tensor.bits)
    if tensor.code == _BOOL:
        dtype = "bool"
    if tensor.lanes != 1:
        dtype += f"x{tensor.lanes}"

    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    strides = [
        itemsize * (tensor.strides[axis] if tensor.strides else math.prod(shape[axis + 1 :]))
        for axis in range(tensor.ndim)
    ]
    # An empty tensor may have no address, but a memoryview needs one.
    address = (tensor.data or 0) + tensor.byte_offset if all(shape) else pointer
    view = _memory.view_of(address, itemsize, shape, strides, readonly)
    return Export(view, shape, dtype, capsule)
