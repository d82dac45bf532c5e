"""Device arrays as other libraries would present them."""

from dataclasses import replace

from tcsched.runtime.arrays.layout import element_strides


def view(whole, host, part):
    """The view of the device array `whole` that `part` is of its host twin."""
    address = whole.address + part.ctypes.data - host.ctypes.data
    return replace(whole, address=address, shape=part.shape, strides=element_strides(part))


class Interface:
    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


class DLPack:
    """An array of a library that has the array API. It is its own namespace."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)

    def __array_namespace__(self):
        return DLPack

    @staticmethod
    def from_dlpack(array):
        return DLPack(array)
