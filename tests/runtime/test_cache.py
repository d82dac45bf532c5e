import errno
import os

import pytest

from tcsched.runtime import cache

KEY, OTHER = cache.key("a", "b"), cache.key("ab")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TCSCHED_CACHE_DIR", str(tmp_path / "new" / "cache"))
    return tmp_path / "new" / "cache"


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_an_entry_comes_back_and_is_private(folder):
    assert cache.read(KEY) is None
    cache.write(KEY, b"code")
    assert (cache.read(KEY), cache.read(OTHER)) == (b"code", None)
    assert [path.stat().st_mode & 0o077 for path in folder.rglob("*")] == [0, 0, 0]


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:32], lambda b: b[:-1] + b"!"]
)
def test_a_damaged_entry_is_a_miss_until_it_is_written_again(folder, damage):
    cache.write(KEY, b"code")
    (path,) = files(folder)
    path.write_bytes(damage(path.read_bytes()))
    assert cache.read(KEY) is None
    cache.write(KEY, b"code")
    assert cache.read(KEY) == b"code"


def test_an_entry_under_another_name_is_a_miss(folder):
    cache.write(KEY, b"code")
    (first,) = files(folder)
    cache.write(OTHER, b"other")
    (second,) = set(files(folder)) - {first}
    first.replace(second)
    assert cache.read(OTHER) is None


def test_an_unusable_folder_means_no_caching(folder):
    folder.parent.write_text("a file")
    cache.write(KEY, b"code")
    assert cache.read(KEY) is None


def test_a_folder_that_others_can_write_to_is_not_trusted(folder):
    cache.write(KEY, b"code")
    next(folder.iterdir()).chmod(0o777)
    assert cache.read(KEY) is None


def test_a_failed_write_leaves_the_old_entry_and_no_draft(folder, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "full")

    cache.write(KEY, b"old")
    monkeypatch.setattr(os, "replace", full_disk)
    cache.write(KEY, b"new")
    assert (cache.read(KEY), len(files(folder))) == (b"old", 1)


def test_the_size_is_bounded_and_entries_in_use_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 16 * 30_000)
    cache.write(KEY, b"kept")
    for number in range(150):
        for path in files(folder):
            os.utime(path, (0, 0))
        assert cache.read(KEY) == b"kept"
        cache.write(cache.key(str(number)), bytes(10_000))
    assert 0 < sum(path.stat().st_size for path in files(folder)) <= cache.MAX_BYTES
