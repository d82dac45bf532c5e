"""A target's hardware and arrays, by the target's name."""

import numpy as np

from tcsched.targets import target_named


def machine_for(target):
    return target_named(target).hardware


def gpu_for(target, device=None):
    return target_named(target, device).hardware


def default_device(target):
    return target_named(target).current_device()


def to_device(array, target="cuda"):
    return target_named(target).place(np.asarray(array))
