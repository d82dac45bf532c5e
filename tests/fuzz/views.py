"""Arrays at random strides, in memory that ends at a page which no one may touch."""

import ctypes
import mmap
from dataclasses import replace

import numpy as np

from tests.devices import to_device

_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
PROT_NONE, FILL, MARGIN = 0, 0x5A, 256


def fenced(size):
    """Whole pages of at least `size` bytes, between two pages that fault."""
    page = mmap.PAGESIZE
    size = -(-max(size, 1) // page) * page
    block = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in (0, page + size):
        if _mprotect(block.ctypes.data + offset, page, PROT_NONE):
            raise OSError(ctypes.get_errno(), "mprotect")
    block[page:-page] = FILL
    return block[page:-page]


def _strides(rng, array, kinds, is_output):
    """In bytes. "packed" is a field of records that have one byte more."""
    order, steps, gaps = list(range(array.ndim)), [1] * array.ndim, [0] * array.ndim
    if "transposed" in kinds:
        rng.shuffle(order)
    if "strided" in kinds:
        steps, gaps = ([rng.choice(x) for _ in order] for x in ([1, 1, 2, 3], [0, 1, 5]))
    signs = [rng.choice([1, -1]) if "reversed" in kinds else 1 for _ in order]
    strides, span = [0] * array.ndim, array.itemsize + ("packed" in kinds)
    for dim in reversed(order):
        if is_output or array.strides[dim] or array.shape[dim] < 2:
            strides[dim] = span * steps[dim] * signs[dim]
            span = span * steps[dim] * max(array.shape[dim], 1) + gaps[dim] * array.itemsize
    return strides


class Placed:
    """A copy of an array as the view `host`, and as `argument`, which is on `device` if given.

    A dimension that an input broadcasts stays so. `kinds` names what else is odd about the view.
    """

    def __init__(self, rng, array, oddness, is_output=False, device=None):
        kinds = ["transposed", "strided", "reversed", "offset"]
        kinds += [] if device or rng.random() < 0.6 else ["packed", "unaligned"]
        self.kinds = [kind for kind in kinds if rng.random() < oddness]
        strides = _strides(rng, array, self.kinds, is_output)
        reaches = [stride * max(n - 1, 0) for stride, n in zip(strides, array.shape, strict=True)]
        size = sum(map(abs, reaches)) + array.itemsize * bool(array.size)
        gap = ("offset" in self.kinds) * array.itemsize + ("unaligned" in self.kinds)
        gap += MARGIN if device else 0
        self._block = fenced(size + 2 * gap)
        low = gap if device or rng.random() < 0.35 else len(self._block) - size - gap
        start = low - sum(reach for reach in reaches if reach < 0)
        self._view = array.shape, array.dtype, start, strides
        self.argument = self.host = self._over(self._block)
        self.host[...] = array
        self._before, self._remote = self._block.copy(), None
        if device:
            self._remote = to_device(self._block, device)
            self.argument = replace(
                self._remote,
                address=self._remote.address + start,
                shape=array.shape,
                strides=tuple(stride // array.itemsize for stride in strides),
                dtype=array.dtype,
            )

    def _over(self, block):
        shape, dtype, start, strides = self._view
        return np.ndarray(shape, dtype, block, start, strides)

    def fetch(self, is_written):
        """The elements as they now are. No other byte of the block may have changed."""
        block = self._block if self._remote is None else self._remote.get()
        if is_written:
            self._over(self._before)[...] = self._over(block)
        assert np.array_equal(block, self._before), "a write to an input, or outside an output"
        return self._over(block)
