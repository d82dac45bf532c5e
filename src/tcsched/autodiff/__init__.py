"""Reverse-mode differentiation: from a program to the program of its gradients."""

from tcsched.autodiff.reverse import Backward, differentiate
from tcsched.autodiff.zeros import with_weak_borders

__all__ = ["Backward", "differentiate", "with_weak_borders"]
