"""Checks seeds in other processes, so that a crash or a hang costs only its own seed."""

import faulthandler
import multiprocessing
import traceback
from collections import Counter
from multiprocessing.connection import wait

# A process that has started CUDA cannot be forked.
_CONTEXT = multiprocessing.get_context("spawn")


def _serve(connection, check, patience):
    faulthandler.enable()
    for seed in iter(connection.recv, None):
        counts, failure = Counter(), None
        faulthandler.dump_traceback_later(patience, exit=True)
        try:
            check(seed, counts)
        except Exception:
            failure = traceback.format_exc(limit=-4)
        faulthandler.cancel_dump_traceback_later()
        connection.send((counts, failure))
        if failure:  # it may have spoiled the process, as a fault on a GPU does
            return


def outcomes(check, seeds, workers, patience):
    """Yields (seed, counts, failure or None) of `check(seed, counts)`, which must pickle."""
    seeds, busy = iter(seeds), {}

    def hand_out(connection=None, process=None):
        seed = next(seeds, None)
        if seed is not None and connection is None:
            connection, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(target=_serve, args=(theirs, check, patience), daemon=True)
            process.start()
            theirs.close()
        if connection is not None:
            connection.send(seed)
            if seed is None:
                process.join()
            else:
                busy[connection] = process, seed

    for _ in range(workers):
        hand_out()
    while busy:
        for connection in wait(busy):
            process, seed = busy.pop(connection)
            try:
                counts, failure = connection.recv()
            except (EOFError, ConnectionResetError):
                process.join()
                counts, failure = Counter(), f"a crash or a hang: exit code {process.exitcode}"
            if failure:
                process.join()
                hand_out()
            else:
                hand_out(connection, process)
            yield seed, counts, failure
