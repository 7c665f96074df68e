"""Arrays of awkward layouts and kinds."""

import ctypes

import numpy as np

LAYOUTS = ["plain", "strided", "reversed", "fortran", "swapped", "unaligned"]


def laid_out(values, layout):
    """A new, writable array that equals values."""
    shape, dtype = values.shape, values.dtype
    if layout == "strided":
        made = np.zeros((*shape, 2), dtype)[..., 1]
    elif layout == "reversed" and shape:
        made = np.zeros(shape, dtype)[::-1]
    elif layout == "fortran":
        made = np.zeros(shape, dtype, order="F")
    elif layout == "swapped":
        made = np.zeros(shape, dtype.newbyteorder())
    elif layout == "unaligned":
        made = np.ndarray(shape, dtype, bytearray(values.nbytes + 1), offset=1)
    else:
        made = np.zeros(shape, dtype)
    made[...] = values
    return made


class Tensor:
    """Offers only what a PyTorch tensor does: DLPack and new_empty."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def new_empty(self, shape):
        return type(self)(np.empty(shape, self.array.dtype))


class OldTensor(Tensor):
    """Knows no versioned capsules."""

    def __dlpack__(self):
        return self.array.__dlpack__()


class BFloat16Tensor(Tensor):
    """Presents uint16 bits as bfloat16, which NumPy lacks."""

    def __dlpack__(self):
        capsule = self.array.__dlpack__()
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_uint8.from_address(tensor + 20).value = 4  # DLTensor.dtype.code = kDLBfloat
        return capsule
