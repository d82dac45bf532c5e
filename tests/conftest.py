import pytest


@pytest.fixture(autouse=True, scope="session")
def private_kernel_cache(tmp_path_factory):
    """Keeps the tests, and the processes that they start, out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TCSCHED_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(autouse=True)
def own_stored_kernels(request):
    """A test may patch the compiler, so no other test may recall what it compiled."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tcsched.driver.cache._code", lambda: request.node.nodeid)
        # Entries are written even if someone edits the package meanwhile.
        patch.setattr("tcsched.driver.cache.is_unedited", lambda: True)
        yield


@pytest.fixture(scope="session")
def real_gpu():
    """The current device, as a `Gpu`. Without one the test is skipped."""
    from tcsched.errors import BackendError
    from tests.devices import gpu_for

    try:
        return gpu_for("cuda")
    except BackendError as error:
        pytest.skip(f"needs a GPU: {error}")


@pytest.fixture(params=["cuda-sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu_target(request):
    """Runs a test on the simulator, and again on the GPU if there is one."""
    if request.param == "cuda":
        request.getfixturevalue("real_gpu")
    return request.param


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on a real GPU, and is skipped without one")
