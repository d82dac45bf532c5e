import warnings

import pytest


@pytest.fixture
def torch(real_gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a PyTorch that was built for CUDA")
    return torch


@pytest.fixture
def cupy(real_gpu):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip("cupy")
