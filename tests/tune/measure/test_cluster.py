"""A real Dask scheduler and workers, all bound to 127.0.0.1."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import tcsched as tc
from tcsched.hardware.host import MAX_THREADS, host, threads_asked, threads_up_to
from tcsched.tune.measure import remote
from tcsched.tune.measure.cluster import ClusterMeasurer
from tests.tune.tuning import MATMUL, QUICK, plant, product, random

distributed = pytest.importorskip("distributed")

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Dask:
    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.scheduler = self.start("scheduler", "--port", "0")

    def start(self, command, *arguments, **variables):
        file = ["--scheduler-file", self.folder / "scheduler.json"]
        paths = str(Path(__file__).parents[3]), str(Path(tc.__file__).parents[1])
        variables |= {"PYTHONPATH": os.pathsep.join(paths), "TMPDIR": str(self.folder)}
        process = subprocess.Popen(
            [sys.executable, "-m", "dask", command, *LOOPBACK, *file, *arguments],
            env=os.environ | variables,
            stderr=subprocess.DEVNULL,
        )
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)
        return process

    def worker(self, threads):
        return self.start("worker", "--no-nanny", "--nthreads=1", TCSCHED_NUM_THREADS=str(threads))

    def address(self):
        for _ in range(1200):
            try:
                return json.loads((self.folder / "scheduler.json").read_text())["address"]
            except (OSError, ValueError):
                time.sleep(0.05)
        raise TimeoutError("the scheduler did not start")


@pytest.fixture
def dask(tmp_path_factory):
    with ExitStack() as stack:
        yield Dask(tmp_path_factory.mktemp("dask"), stack)


def test_work_is_spread_over_like_workers_and_survives_the_loss_of_one(dask, tmp_path, monkeypatch):
    with pytest.raises(tc.BackendError, match="no worker"):
        tc.autotune(product(4, 5, 6), cluster=dask.address(), **QUICK)
    alike = {dask.worker(host().threads).pid for _ in range(2)}
    dask.worker(host().threads + 1)
    target = plant(monkeypatch, tmp_path, "lose the Dask worker", "crash", slow_default=True)
    op, (a, b), cache = tc.define(MATMUL), random((40, 50), (50, 60)), tmp_path / "db"
    settings = {"strategy": "exhaustive", "generations": 1, "pop_size": 6, "progress": False}
    with distributed.Client(dask.address(), set_as_default=False) as client:
        client.wait_for_workers(3, timeout=60)
        best = op.autotune(a, b, cluster=client, cache=cache, **settings)
        assert len(client.nthreads()) == 2  # the crash cost none, and the client is still open
    assert target.struck() == {"lose the Dask worker", "crash"}
    (entry,) = tc.Database(cache).entries()
    assert (entry.trials, entry.speedup) == (7, 2)
    assert op.compile(a, b, cache=cache).schedule == best
    np.testing.assert_allclose(op(a, b, schedule=best), a @ b, atol=1e-4)

    log = target.log()
    assert {parent for _, parent, _, _ in log} == alike
    for timing in (item for item in log if item[0] == "time"):
        assert [x for x in log if x is not timing and x[2] < timing[3] and timing[2] < x[3]] == []


def test_hazard_45_a_worker_tunes_for_its_cores_though_dask_limits_openmp(dask, tmp_path):
    threads = threads_up_to(MAX_THREADS)
    if threads == 1 or threads_asked():
        pytest.skip("needs several CPUs, and no TCSCHED_NUM_THREADS")
    dask.start("worker", "--no-nanny", "--nthreads=1", OMP_NUM_THREADS="1")  # as a nanny would
    settings = {"generations": 1, "pop_size": 1, "progress": False, "cache": tmp_path / "db"}
    with distributed.Client(dask.address(), set_as_default=False) as client:
        client.wait_for_workers(1, timeout=60)
        tc.autotune(product(4, 5, 6), cluster=client, **settings)
    (entry,) = tc.Database(tmp_path / "db").entries()
    assert f" {threads} threads" in entry.hardware


def test_an_unreachable_cluster_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr("tcsched.tune.measure.cluster._CONNECT_SECONDS", 0.3)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(tc.BackendError, match=f"cannot reach a Dask scheduler at '{address}'"):
            tc.autotune(product(4, 5, 6), cluster=address, cache=tmp_path / "db")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("cluster", [3, "", True])
def test_what_is_no_cluster_is_refused(cluster):
    with pytest.raises(tc.ArgumentError, match="cluster= takes a Dask client or an address"):
        tc.autotune(product(4, 5, 6), cluster=cluster, **QUICK)


def test_a_bench_that_expired_is_made_again_and_a_lost_client_keeps_the_best(tmp_path, monkeypatch):
    plant(monkeypatch, tmp_path, slow_default=True)
    measure, rounds, cache = ClusterMeasurer.measure, [], tmp_path / "db"

    def troubled(measurer, *arguments):
        rounds.append(measurer)
        if len(rounds) == 1:
            remote._close(*remote._sessions)
        else:
            measurer.close()
            client.close()
        return measure(measurer, *arguments)

    monkeypatch.setattr(ClusterMeasurer, "measure", troubled)
    place = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_port": 0}
    workers = {"n_workers": 1, "threads_per_worker": 1, "worker_dashboard_address": "127.0.0.1:0"}
    settings = QUICK | {"generations": 2, "cache": cache}
    with (
        distributed.LocalCluster(processes=False, protocol="tcp://", **place, **workers) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        pytest.warns(RuntimeWarning, match="tuning stopped early"),
    ):
        best = tc.autotune(product(40, 50, 60), cluster=client, **settings)
    (entry,) = tc.Database(cache).entries()
    assert (entry.schedule, entry.speedup) == (best, 2) and not remote._sessions
