"""Whether arrays share memory: at the same addresses, or through two maps of one file."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.lib.array_utils import byte_bounds

from tcsched.runtime.arrays.foreign import is_tensor
from tcsched.runtime.arrays.regions import MappedRegion, regions

Regions = tuple[MappedRegion, ...]

_WORK = 10_000  # deciding overlap exactly is NP-hard; past this, assume it

# The mapped regions under each array or storage, by its id, with a weak reference to it and the
# address of a storage, which can move. An address cannot be the key, as the next map may reuse it.
_known: dict[int, tuple[object, int, Regions]] = {}


def may_overlap(a: ndarray, b: ndarray) -> bool:
    if addresses_meet(a, b):
        return True
    return any(addresses_meet(a, _moved(b, shift)) for shift in set(_shifts(b, a)))


def addresses_meet(a: ndarray, b: ndarray) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def is_mapped_twice(output: Any, others: Sequence[Any]) -> bool:
    """Whether another array maps the same part of a file. If not, addresses show overlap."""
    return any(any(_shifts(output, other)) for other in others if other is not output)


def _shifts(ours: Any, theirs: Any) -> Iterator[int]:
    """The distances from a byte of a file under our array to the same byte under theirs.

    Asking the system is slow, so it is not done if either lies in an allocator's memory.
    """
    if (other := _block_of(theirs)) is None or (own := _block_of(ours)) is None:
        return
    for a in _files_under(own):
        for b in _files_under(other):
            if a.file == b.file and (a.is_shared or b.is_shared):
                shift = b.origin - a.origin
                if a.start + shift < b.stop and b.start < a.stop + shift:
                    yield shift


def _moved(array: ndarray, shift: int) -> ndarray:
    """A view with the same layout at other addresses, for tests of overlap. Never read it."""
    interface = array.__array_interface__
    interface |= {"data": (interface["data"][0] + shift, True), "typestr": f"V{array.itemsize}"}
    del interface["descr"]
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _block_of(value: Any) -> Any:
    """The array or the storage that `value` is a view of, or None for an allocator's memory."""
    block = None
    while value is not None:
        if isinstance(value, ndarray):
            if value.base is None and value.flags.owndata:
                return None
            block, value = value, value.base
        elif is_tensor(value):
            return None if is_allocated(storage := value.untyped_storage()) else storage
        elif isinstance(value, bytes | bytearray):
            return None
        else:
            value = getattr(value, "obj" if isinstance(value, memoryview) else "base", None)
    return block


def is_allocated(storage: Any) -> bool:
    """Whether a tensor's storage is ordinary memory from PyTorch's allocator."""
    return storage.resizable() and not storage.is_shared()


def _files_under(block: Any) -> Regions:
    """The regions of files that a block lies in. The system is asked once for each block."""
    is_array = isinstance(block, ndarray)
    known, address = _known.get(id(block)), 0 if is_array else block.data_ptr()
    if known and known[1] == address:
        return known[2]
    start, stop = byte_bounds(block) if is_array else (address, address + block.nbytes())
    key, forget, found = id(block), _known.pop, regions(start, stop) if start < stop else ()
    _known[key] = weakref.ref(block, lambda _: forget(key, None)), address, found
    return found
