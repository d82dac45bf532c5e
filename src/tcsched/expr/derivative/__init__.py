"""Reverse-mode differentiation: from a program to the program of its gradients."""

from tcsched.expr.derivative.reverse import Backward, differentiate
from tcsched.expr.derivative.zeros import with_weak_borders

__all__ = ["Backward", "differentiate", "with_weak_borders"]
