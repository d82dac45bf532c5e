"""Spreads candidates over the workers of a Dask cluster."""

from __future__ import annotations

import pickle
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from tcsched.autoschedule.nearest import Choices
from tcsched.errors import ArgumentError, BackendError
from tcsched.loopnest.schedule import Schedule
from tcsched.targets import Target
from tcsched.tune.db.identity import Hardware, hardware_key
from tcsched.tune.measure import remote
from tcsched.tune.measure.jobs import ClusterLost, Result, Task, Timing

_CONNECT_SECONDS = 5.0
_ANSWER_SECONDS = 20.0  # for a worker to import tcsched and name its hardware
_VACANT_SECONDS = 15.0  # with no worker, after which none is expected back
_POLL_SECONDS, _GRACE = 0.2, 0.4
_POLLS = 10  # at the futures, for each question to the scheduler
_CHUNK = 3  # candidates for each of a worker's threads


@dataclass(frozen=True)
class _RunWhenUnpickled:
    """A call that runs when it is unpickled, so that Dask sees only bytes and no keys or futures.

    The scheduler then needs no tcsched, and where a worker has none only the task fails.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class Cluster:
    """The workers with the hardware that is tuned for: this machine's, or else the commonest."""

    def __init__(self, cluster: Any, target: Target) -> None:
        self.client, self._is_ours = _connected(cluster)
        self._target, self._version = target, version("tcsched")
        self._asked: dict[str, Any] = {}
        self.retired: dict[str, str] = {}  # the reason, by address
        try:
            self.hardware, self.summary = self._chosen()
        except BaseException:
            self.close()
            raise

    def submit(self, address: str, function: Callable[..., Any], *arguments: Any) -> Any:
        payload, key = (
            pickle.dumps(_RunWhenUnpickled(function, arguments)),
            f"tcsched-{uuid.uuid4().hex}",
        )
        try:
            return self.client.submit(pickle.loads, payload, key=key, workers=[address])
        except Exception as error:
            raise ClusterLost(f"the cluster's scheduler takes no work: {error!r}") from None

    def threads(self) -> dict[str, int]:
        try:
            return dict(self.client.nthreads(callback_timeout=_CONNECT_SECONDS))
        except Exception as error:
            raise ClusterLost(f"the cluster's scheduler does not answer: {error!r}") from None

    def _present(self) -> dict[str, tuple[Hardware, int]]:
        """The hardware and threads of each worker that has answered. Newcomers are asked."""
        threads = self.threads()
        for address in self._asked.keys() - threads.keys():  # another may start at that address
            del self._asked[address]
            self.retired.pop(address, None)
        for address in threads.keys() - self._asked.keys():
            self._asked[address] = self.submit(address, remote.describe, self._target)
        found = {}
        for address in threads.keys() - self.retired.keys():
            if not isinstance(answer := self._asked[address], tuple) and answer.done():
                try:
                    answer = self._asked[address] = answer.result(_CONNECT_SECONDS)
                except Exception as error:
                    self.retired[address] = f"{type(error).__name__}: {error}"
            if isinstance(answer, tuple) and answer[0] != self._version:
                self.retired[address] = f"it has tcsched {answer[0]}, not {self._version}"
            elif isinstance(answer, tuple):
                found[address] = answer[1], threads[address]
        self._silent = len(threads.keys() - self.retired.keys() - found.keys())
        return found

    def _chosen(self) -> tuple[Hardware, str]:
        start = time.monotonic()
        present, limit = self._present(), _ANSWER_SECONDS
        while self._silent and (waited := time.monotonic() - start) < limit:
            if present:  # the rest may be busy, but get as long again as the first one took
                limit = min(limit, 2 * waited + _ANSWER_SECONDS / 10)
            time.sleep(_POLL_SECONDS / 4)
            present = self._present()
        if not present:
            raise BackendError(self.no_worker_message())
        counts = Counter(hardware for hardware, _ in present.values())
        hardware = counts.most_common(1)[0][0]
        with suppress(BackendError):  # this machine needs no GPU
            own = self._target.hardware
            hardware = own if own and own in counts else hardware
        summary = f"{counts[hardware]} of {len(self._asked)} workers: {hardware_key(hardware)}"
        return hardware, summary

    def workers(self) -> dict[str, int]:
        """The threads of each worker that can be used now."""
        return {a: n for a, (hardware, n) in self._present().items() if hardware == self.hardware}

    def no_worker_message(self) -> str:
        reasons = "".join(f"\n  {address}: {reason}" for address, reason in self.retired.items())
        return (
            f"the cluster has no worker that can tune this; start one with 'dask worker'{reasons}"
        )

    def close(self) -> None:
        self._asked.clear()
        if self._is_ours:
            with suppress(OSError):
                self.client.close(_CONNECT_SECONDS)


def _connected(cluster: Any) -> tuple[Any, bool]:
    """A client, and whether it was made here."""
    try:
        from distributed import Client
    except ImportError:
        raise ArgumentError("cluster= needs Dask; run: pip install distributed") from None
    if isinstance(cluster, Client):
        if cluster.asynchronous or cluster.status != "running":
            raise ArgumentError("cluster= needs a Dask client that is open and not asynchronous")
        return cluster, False
    address = getattr(cluster, "scheduler_address", cluster)
    if not isinstance(address, str) or not address.strip():
        raise ArgumentError(f"cluster= takes a Dask client or an address, not {cluster!r}")
    try:
        client: Any = Client
        return client(address, timeout=_CONNECT_SECONDS, set_as_default=False), True
    except ValueError as error:
        raise ArgumentError(f"{address!r} is not the address of a scheduler: {error}") from None
    except OSError as error:
        raise BackendError(f"cannot reach a Dask scheduler at {address!r}: {error}") from None


class ClusterMeasurer:
    """Each worker times its candidates against the default schedule there, so ratios compare."""

    def __init__(self, cluster: Cluster, task: Task, compilers: int | None) -> None:
        self._cluster, self._task, self._most = cluster, task, compilers or 1 << 30
        self._name = uuid.uuid4().hex
        self._started: set[str] = set()  # the workers that have a measurer, as far as is known
        self._used: set[str] = set()  # those that may have one

    @property
    def width(self) -> int:
        return max(sum(min(n, self._most) for n in self._cluster.workers().values()), 1)

    def baseline(self, deadline: float) -> Result | None:
        return next(self._distribute("baseline", [None], lambda _: (), deadline), None)

    def measure(
        self, candidates: Sequence[Choices], known: Set[str], best: float, deadline: float
    ) -> Iterator[Result]:
        seen = set(known)

        def arguments(chunk: list[Choices]) -> tuple[Any, ...]:
            return chunk, seen, best

        for results in self._distribute("measure", candidates, arguments, deadline):
            for result in results or ():
                best = min(best, result.ratio)
                seen.add(result.steps)
                yield result

    def race(self, schedules: Sequence[Schedule], seconds: float, deadline: float) -> list[Timing]:
        answers = self._distribute("race", [None], lambda _: (schedules, seconds), deadline)
        return next(answers, None) or []

    def _distribute(
        self, action: str, items: Sequence[Any], arguments: Callable[[Any], Any], deadline: float
    ) -> Iterator[Any]:
        """Gives each idle worker a chunk of `items`. A lost worker's chunk goes to another."""
        cluster, queue, last_seen_worker = self._cluster, deque(items), time.monotonic()
        running: dict[str, tuple[Any, list[Any]]] = {}
        while (now := time.monotonic()) < deadline + _GRACE and (
            running or (queue and now < deadline)
        ):
            workers = cluster.workers()
            last_seen_worker = now if workers else last_seen_worker
            if now - last_seen_worker > _VACANT_SECONDS:
                raise ClusterLost(cluster.no_worker_message())
            for address, (future, chunk) in list(running.items()):
                if future.done() or address not in workers:
                    del running[address]
                    try:
                        if address not in workers and not future.done():
                            raise remote.Expired("the worker has gone")
                        answer = future.result(_CONNECT_SECONDS)
                    except ArgumentError:
                        raise
                    except Exception as error:
                        queue += chunk
                        self._started.discard(address)
                        if address in workers and not isinstance(error, remote.Expired):
                            cluster.retired[address] = f"{type(error).__name__}: {error}"
                            del workers[address]
                    else:
                        yield answer
            share = -(-len(queue) // max(len(workers), 1))
            idle = sorted(workers.keys() - running.keys(), key=lambda x: x not in self._started)
            for address in idle:  # those that have a measurer come first
                threads = min(workers[address], self._most)
                if count := min(_CHUNK * threads, share, len(queue)):
                    chunk = [queue.popleft() for _ in range(count)]
                    setup = None if address in self._started else (self._task, threads)
                    job = (self._name, address), setup, action, arguments(chunk), deadline - now
                    running[address] = cluster.submit(address, remote.perform, *job), chunk
                    self._started.add(address)
                    self._used.add(address)
            if running or queue:
                _wait([future for future, _ in running.values()])

    def close(self) -> None:
        # `run` does not queue behind a worker's task, which is the one to be stopped.
        with suppress(Exception):  # a measurer that cannot be reached expires by itself
            if present := list(self._used & self._cluster.threads().keys()):
                self._cluster.client.run(
                    remote.end,
                    self._name,
                    workers=present,
                    on_error="ignore",
                    callback_timeout=_CONNECT_SECONDS,
                )


def _wait(futures: Sequence[Any]) -> None:
    """Dask's own `wait` goes through the default client, which this one need not be."""
    for _ in range(_POLLS):
        if any(future.done() for future in futures):
            return
        time.sleep(_POLL_SECONDS / _POLLS)
