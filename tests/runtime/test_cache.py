import errno
import os
import pwd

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


@pytest.mark.parametrize("level", [0, 1, 2])
@pytest.mark.parametrize("fault", ["writable", "owned", "link"])
def test_what_others_could_have_written_is_not_trusted(folder, level, fault):
    cache.write(KEY, b"code")
    (entry,) = files(folder)
    path = [entry, *entry.parents][level]
    if fault == "writable":
        path.chmod(path.stat().st_mode | 0o020)
    elif fault == "link":
        path.symlink_to(path.rename(folder.parent / "elsewhere"))
    elif os.geteuid():
        pytest.skip("only root can give a file away")
    else:
        os.chown(path, 1, 1)
    assert cache.read(KEY) is None
    cache.write(KEY, b"new")
    assert cache.read(KEY) == (None if level else b"new")
    assert not level or entry.read_bytes().endswith(b"code")
    assert fault != "link" or cache.files() == [entry] * (level == 0)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_an_entry_that_is_no_file_is_a_miss(folder, make):
    cache.write(KEY, b"code")
    (path,) = files(folder)
    path.unlink()
    make(path, 0o700)
    assert cache.read(KEY) is None
    cache.write(KEY, b"code")
    assert files(folder) in ([], [path])


def test_a_user_with_no_home_has_no_cache(tmp_path, monkeypatch):
    for name in "TCSCHED_CACHE_DIR", "HOME", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    cache.write(KEY, b"code")
    assert (cache.read(KEY), cache.files(), os.listdir()) == (None, [], [])


def test_a_failed_write_leaves_the_old_entry_and_no_draft(folder, monkeypatch):
    def full_disk(*_, **__):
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


@pytest.mark.parametrize("date", [0, 2**32])
def test_left_overs_of_any_date_give_way_and_a_database_never_does(folder, monkeypatch, date):
    monkeypatch.setattr(cache, "MAX_BYTES", 16 * 30_000)
    cache.write(KEY, b"code")
    (entry,) = files(folder)
    database = folder / "tuning.sqlite"
    for path in database, *[entry.with_name(f"{number}.part") for number in range(9)]:
        path.write_bytes(bytes(10_000))
        os.utime(path, (date, date))
    cache.write(beside := KEY[0] + OTHER[1:], bytes(10_000))
    cache.write(KEY[0] + "too large", bytes(30_000))
    assert sum(path.stat().st_size for path in entry.parent.iterdir()) <= 30_000
    assert (cache.read(KEY), cache.read(beside)) == (b"code", bytes(10_000))
    assert database.exists() and database not in cache.files()
