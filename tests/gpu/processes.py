"""Runs a script in an interpreter of its own."""

import subprocess
import sys
import textwrap

PRELUDE = """
import os, sys
import numpy as np, pytest, tcsched as tc
from numpy.testing import assert_array_equal
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
op = tc.define("def shift(float(M,N) X, float a) -> (Y) { Y(i,j) = X(i,j) + a }")
host = np.arange(64 * 48, dtype=np.float32).reshape(64, 48)
"""


def run_script(script):
    """The finished process. The script has `op`, which adds a number to a matrix, and `host`."""
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400)
