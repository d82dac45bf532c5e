import pytest

from tests.autodiff.random_programs import check_seed


@pytest.mark.parametrize(("target", "seeds"), [("reference", range(20)), ("cpu", range(24, 26))])
def test_gradients_agree_with_finite_differences(target, seeds):
    first, second = map(sum, zip(*[check_seed(seed, target) for seed in seeds], strict=True))
    assert first >= len(seeds) and second >= len(seeds) // 2  # so few were passed over as kinks
