"""The `tcsched` command. A subcommand's module is imported only when it runs."""

from __future__ import annotations

import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from tcsched.cli.parser import UsageError, parse
from tcsched.errors import Error

__all__ = ["main"]

_SIGNALLED = 128  # a shell's status for a process that a signal ended, less the signal's number


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line, and gives its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name can hold any bytes
    stopped_by = signal.SIGINT

    def interrupt(*_: Any) -> None:
        """`timeout` and job schedulers send SIGTERM, which must tidy up as Ctrl-C does."""
        nonlocal stopped_by
        if stopped_by != signal.SIGTERM:  # `timeout` sends two, and the second must not stop that
            stopped_by = signal.SIGTERM
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            warnings.simplefilter("default", UserWarning)
            warnings.simplefilter("default", RuntimeWarning)
            status = _perform(sys.argv[1:] if arguments is None else arguments)
        print(end="", flush=True)
        return status
    except KeyboardInterrupt:
        return _SIGNALLED + stopped_by
    except BrokenPipeError:
        return _SIGNALLED + signal.SIGPIPE
    except (Error, OSError, MemoryError) as error:
        _say("error", _explained(error))
        return 2 if isinstance(error, UsageError) else 1
    finally:
        signal.signal(signal.SIGTERM, before)
        _settle_output()


def _perform(arguments: Sequence[str]) -> int:
    try:
        flags = parse(arguments)
    except SystemExit:  # argparse has printed the help or the version
        return 0
    module, function = flags.handler.split(":")
    status: int | None = getattr(import_module(f"{__name__}.{module}"), function)(flags)
    return status or 0


def _explained(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"out of memory: {error}".removesuffix(": ")
    if isinstance(error, OSError) and error.strerror:
        return error.strerror + (f": {error.filename!r}" if error.filename else "")
    return str(error)


def _show_warning(message: Warning | str, *place: Any, **more: Any) -> None:
    _say("warning", str(message))


def _say(kind: str, message: str) -> None:
    """On one line, but for a line of source and the caret under it."""
    lines = message.splitlines() or [""]
    pointer = lines[-2:] if len(lines) > 2 and lines[-1].strip() == "^" else []
    text = " ".join(line.strip() for line in lines[: len(lines) - len(pointer)])
    pointer = pointer if pointer and pointer[0].strip() else []  # a blank line shows nothing
    print(f"tcsched: {kind}: {text}", *pointer, sep="\n", file=sys.stderr)


def _settle_output() -> None:
    """Drops what cannot be written, or Python would complain of it as it exits."""
    try:
        print(end="", flush=True)
    except OSError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
