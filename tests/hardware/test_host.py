import math
import os
import sys

import pytest

from tcsched.errors import BackendError
from tcsched.hardware import host as machine


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(f"{text}\n"))


def test_the_host_is_plausible():
    host = machine.host()
    assert host is machine.host()
    assert 16 <= host.line < host.l1 <= host.l2
    assert host.target.has("sse2") or not host.target.is_x86


def test_the_environment_sets_the_threads(monkeypatch):
    monkeypatch.setenv("TCSCHED_NUM_THREADS", " 37 ")
    assert machine.thread_count() == 37


@pytest.mark.parametrize("text", ["0", "-1", "two", "1.5", "4097", "9" * 5000])
def test_a_bad_thread_count_is_refused(monkeypatch, text):
    monkeypatch.setenv("TCSCHED_NUM_THREADS", text)
    with pytest.raises(BackendError, match="TCSCHED_NUM_THREADS must be a whole number"):
        machine.thread_count()


@pytest.mark.skipif(sys.platform != "linux", reason="needs affinity")
@pytest.mark.parametrize(("quota", "threads"), [(math.inf, 6), (2.5, 3), (0.1, 1), (64, 6)])
def test_threads_follow_affinity_and_quota(monkeypatch, quota, threads):
    monkeypatch.delenv("TCSCHED_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(10, 16)))
    monkeypatch.setattr(machine, "cpu_quota", lambda: quota)
    assert machine.thread_count() == threads


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("", {}, math.inf),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "150000 100000"}, 1.5),
        ("0::/\udcff\x1c", {"cpu.max": "50000 100000"}, 0.5),
        ("4:cpuacct,cpu:/", {"cpu/cpu.cfs_quota_us": 200, "cpu/cpu.cfs_period_us": 100}, 2),
        ("1:cpu:/a\n0::/", {"cpu/a/cpu.cfs_quota_us": 70, "cpu/a/cpu.cfs_period_us": 10}, 7),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, math.inf),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/hidden",
            {"cpu,cpuacct/cpu.cfs_quota_us": 300, "cpu,cpuacct/cpu.cfs_period_us": 100},
            3,
        ),
    ],
)
def test_cgroup_quotas(tmp_path, groups, files, quota):
    write(tmp_path, {"proc/self/cgroup": groups})
    write(tmp_path / "sys/fs/cgroup", files)
    assert machine.cpu_quota(tmp_path) == quota


def test_caches_are_counted_per_core_not_per_hardware_thread(tmp_path):
    assert machine.linux_caches(3, tmp_path) == {}
    cpu = tmp_path / "sys/devices/system/cpu/cpu3"
    write(cpu, {"topology/thread_siblings_list": "3,11"})
    names = ("level", "type", "size", "shared_cpu_list", "coherency_line_size")
    caches = [
        (1, "Data", "48K", "3,11", 128),
        (1, "Instruction", "32K", "3,11", 64),
        (2, "Unified", "4096K", "0-3,8-11", 64),
        (3, "Unified", "30720K", "0-15", 64),
    ]
    for number, values in enumerate(caches):
        write(cpu / f"cache/index{number}", dict(zip(names, values, strict=True)))
    expected = {"l1": 48 << 10, "l2": 1 << 20, "l3": 30 << 20, "line": 128}
    assert machine.linux_caches(3, tmp_path) == expected
