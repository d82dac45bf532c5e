"""What `pyproject.toml` declares."""

import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tcsched.runtime.cuda import nvrtc

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))[
    "project"
]
# The least that PyTorch's builds for CUDA 12.6 and 13.0 ask for. The first also wants it under 13.
PYTORCH = [
    {"cuda-bindings": "12.9.4", "nvidia-cuda-nvrtc-cu12": "12.6.85"},
    {"cuda-bindings": "13.0.3", "nvidia-cuda-nvrtc": "13.0.88"},
]


@pytest.mark.parametrize("extra", ["cuda", "test"])
def test_hazard_47_the_extras_install_beside_pytorch(extra):
    for wanted in map(Requirement, PROJECT["optional-dependencies"][extra]):
        for versions in PYTORCH:
            assert wanted.name not in versions or versions[wanted.name] in wanted.specifier


def test_hazard_47_no_untried_release_of_llvmlite_is_accepted():
    (wanted,) = [x for x in map(Requirement, PROJECT["dependencies"]) if x.name == "llvmlite"]
    major, minor = map(int, (tried := metadata.version("llvmlite")).split(".")[:2])
    assert tried in wanted.specifier and f"{major}.{minor + 1}" not in wanted.specifier


def test_nvrtc_is_of_the_release_of_cuda_that_the_bindings_are_for():
    """Beside PyTorch for CUDA 12, two are installed."""
    pytest.importorskip("cuda.bindings")
    major = metadata.version("cuda-bindings").partition(".")[0]
    assert nvrtc.Nvrtc().name.startswith(f"NVRTC {major}.")
