import pytest


@pytest.fixture(autouse=True, scope="session")
def private_kernel_cache(tmp_path_factory):
    """Keeps the tests, and the processes that they start, out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TCSCHED_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield
