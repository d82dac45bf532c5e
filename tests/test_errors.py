import pytest

from tcsched.errors import suggestion


@pytest.mark.parametrize(
    ("name", "tail"),
    [("taget", "; did you mean 'target'?"), ("TARGET", "; did you mean 'target'?"), ("zzz", "")],
)
def test_a_near_name_is_suggested(name, tail):
    assert suggestion(name, ["cache", "target"]) == tail


def test_a_name_that_is_refused_is_not_suggested_for_itself():
    assert suggestion("target", ["cache", "target"]) == ""


def test_long_names_are_not_compared():
    assert suggestion("n" * 61, ["n" * 60]) == suggestion("n" * 60, ["n" * 61]) == ""
