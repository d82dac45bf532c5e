import copy
import gc
import pickle
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tcsched as tc
from tcsched.expr.types import ELEMENT_TYPES
from tcsched.runtime.cuda import dlpack
from tcsched.runtime.cuda.arrays import describe, device_of, inspect
from tests.devices import to_device
from tests.runtime.cuda.views import DLPack, Interface, view

HOST = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
PARTS = {
    "whole": HOST,
    "transposed": HOST.T,
    "offset": HOST[1:, 2:, 1::2],
    "reversed": HOST[::-1, :, ::-2],
    "broadcast": np.broadcast_to(HOST[0, 0], (3, 6)),
    "single": HOST[1, 2, 3, ...],
}
DTYPES = list(dict.fromkeys(ELEMENT_TYPES.values()))


@pytest.mark.parametrize("part", [*PARTS.values(), HOST[:0]], ids=[*PARTS, "empty"])
def test_a_view_goes_over_and_comes_back(gpu_target, part):
    array = to_device(part, gpu_target)
    assert_array_equal(array.get(), part, strict=True)
    assert not part.size or array.get().strides == part.strides


def test_a_copy_or_a_pickle_has_memory_of_its_own(gpu_target):
    array = to_device(HOST.T, gpu_target)
    for other in (copy.deepcopy(array), pickle.loads(pickle.dumps(array))):
        assert other.address != array.address
        assert_array_equal(other.get(), HOST.T, strict=True)


def test_an_empty_array_gives_dlpack_a_null_pointer(gpu_target):
    capsule = to_device(HOST[:0], gpu_target).__dlpack__()
    assert dlpack.read(capsule)[0].data == 0
    assert describe(DLPack(to_device(HOST[:0], gpu_target))).shape == (0, 5, 6)


def test_an_empty_view_gives_the_interface_a_null_pointer():
    empty = view(to_device(HOST, "cuda-sim"), HOST, HOST[1:1])
    assert empty.address and empty.__cuda_array_interface__["data"] == (0, False)


def test_dlpack_gives_copies_on_the_host_and_on_the_device(gpu_target):
    array = to_device(HOST.T, gpu_target)
    assert_array_equal(np.from_dlpack(array, device="cpu"), HOST.T, strict=True)
    capsule = array.__dlpack__(copy=True)
    address = dlpack.read(capsule)[0].data
    assert address != array.address
    assert_array_equal(replace(array, address=address).get(), HOST.T)
    for refused in ({"dl_device": (1, 0), "copy": False}, {"dl_device": (2, 7)}):
        with pytest.raises(BufferError):
            array.__dlpack__(**refused)


@pytest.mark.parametrize("read_only", [False, True])
def test_an_old_interface_makes_an_old_capsule_read_only(read_only):
    value = DLPack(to_device(HOST, "cuda-sim"))
    value.__cuda_array_interface__ = {"version": 2, "data": (value.array.address, read_only)}
    assert describe(value).writable is not read_only


def test_wide_gaps_and_fields_of_records_are_packed(gpu_target):
    column = np.arange(1 << 16).reshape(4, -1)[:, 7]
    records = np.array([(1, 2.5), (3, 4.5)], "i1,f4")["f1"]
    for part in (column, records):
        array = to_device(part, gpu_target)
        assert array.strides == (1,)
        assert_array_equal(array.get(), part, strict=True)


@pytest.mark.parametrize("protocol", [Interface, DLPack])
@pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
def test_the_protocols_are_read_with_no_copy(gpu_target, protocol, part):
    original = view(to_device(HOST, gpu_target), HOST, part)
    array = describe(protocol(original))
    assert (array.address, array.device) == (original.address, original.device)
    assert_array_equal(array.get(), part, strict=True)


@pytest.mark.parametrize("protocol", [Interface, DLPack])
def test_every_type_passes(gpu_target, protocol):
    for dtype in DTYPES:
        host = np.array([1, 0, 1], dtype.numpy)
        assert_array_equal(describe(protocol(to_device(host, gpu_target))).get(), host, strict=True)


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_capsules_of_numpy_and_pytorch_are_understood(version):
    torch = pytest.importorskip("torch")
    for dtype in DTYPES:
        tensor = torch.zeros(5, 7, dtype=getattr(torch, dtype.label)).T[1:, ::2]
        capsule = tensor.__dlpack__(max_version=version)
        found, writable = dlpack.read(capsule)
        assert found.data + found.byte_offset == tensor.data_ptr()
        assert (found.shape[:2], found.strides[:2]) == ([6, 3], [1, 14])
        assert (found.dtype(), writable) == (dtype.numpy, True)
    assert not dlpack.read(PARTS["broadcast"].__dlpack__(max_version=(1, 0)))[1]


def test_a_capsule_keeps_the_memory_and_then_lets_it_go(gpu_target):
    array = to_device(HOST, gpu_target)
    alive, capsule = weakref.ref(array), array.__dlpack__()
    del array
    assert alive() is not None
    del capsule
    gc.collect()
    assert alive() is None


def test_the_key_of_a_call_covers_all_but_the_address(gpu_target):
    whole = to_device(HOST, gpu_target)
    parts = [HOST[0], HOST[1], HOST[0, :4], HOST[0, ::-1], HOST.reshape(-1)[1:31].reshape(5, 6)]
    values = [view(whole, HOST, part) for part in parts]
    values += [to_device(HOST[0].astype(np.int32), gpu_target), Interface(values[0])]
    values += [replace(values[0], writable=False), HOST[0], HOST[0].tolist(), [[1]], 1, 1.0]
    assert len({inspect([value])[0] for value in values}) == len(values)
    later = view(whole, HOST, HOST[2])
    assert inspect([later]) == (inspect(values[:1])[0], [whole.address + 240])


def test_what_is_on_the_host_has_no_device():
    values = [HOST, 1, 2.0, [1], np.float32(1), None, "text", memoryview(b"12"), DLPack(HOST)]
    assert device_of(values) is None


def test_two_devices_are_refused():
    array = to_device(HOST, "cuda-sim")
    with pytest.raises(tc.ArgumentError, match="on the simulator and GPU 3"):
        device_of([array, HOST, replace(array, device=3)])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"typestr": "<c8"}, "real numbers, not dtype complex64"),
        ({"typestr": ">f4"}, "real numbers, not dtype >f4"),
        ({"strides": (120, 24, 2)}, "not whole elements"),
        ({"strides": (4,)}, "malformed"),
        ({"shape": (-1, 5, 6)}, "malformed"),
        ({"data": None}, "malformed"),
        ({"mask": SimpleNamespace()}, "has a mask"),
    ],
)
def test_a_bad_interface_is_refused(changes, message):
    with pytest.raises(tc.ArgumentError, match=message):
        describe(Interface(to_device(HOST, "cuda-sim"), **changes))


def test_an_address_between_elements_is_refused():
    array = to_device(HOST, "cuda-sim")
    with pytest.raises(tc.ArgumentError, match="not aligned to its elements"):
        describe(Interface(array, data=(array.address + 2, False), shape=(3,)))
