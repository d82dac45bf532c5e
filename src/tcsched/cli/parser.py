"""The command line. It imports nothing heavy, so that --help is quick."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from tcsched.errors import ArgumentError, suggestion

DEVICES = ("cpu", "cuda", "cuda-sim")
FORMATS = ("loops", "schedule", "params", "passes", "llvm", "asm", "cuda", "ptx")
UNITS = {"tflops": "TFLOP/s", "ms": "ms", "us": "us"}  # by the value of --metric

_SHAPES = """\
shapes:
  gemm     M,N,K
  conv     D,H,W,C,N,K,T,R,S, then three pads and three strides: the image's depth,
           height, width and channels, the batch, the filters and their extents
  pool     the same without C; K is the channels
  FILE.tc  each size and scalar by name: N=32,C=4
"""


class UsageError(ArgumentError):
    """The command line itself is wrong."""


def in_metric(metric: str, operations: int, seconds: float) -> float:
    return {"tflops": operations / seconds / 1e12, "ms": seconds * 1e3, "us": seconds * 1e6}[metric]


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would stop working when a flag is added.
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **settings)
        self.set_defaults(parser=self)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see '{self.prog} --help'")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *unused: Any, **more: Any) -> None:
        from importlib.metadata import version

        print("tcsched", version("tcsched"))
        parser.exit()


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """The flags. `handler` names the module and the function that take them."""
    flags, rest = _parser().parse_known_args(arguments)
    for word in rest:
        # argparse leaves over the positional arguments that follow a flag, and numbers like -1e-3.
        if "words" in flags and not re.match(r"-(-|(?!inf)[a-zA-Z])", word):
            flags.words.append(word)
        else:
            known = re.findall(r"--[\w-]+", flags.parser.format_usage())
            hint = suggestion(word[2:].partition("=")[0], [x[2:] for x in known])
            hint = hint.replace(" '", " '--") if word.startswith("--") else ""
            flags.parser.error(f"unknown argument {word!r}{hint}".removesuffix("?"))
    if not flags.handler:
        flags.parser.error(f"give a command: {', '.join(flags.commands)}")
    return flags


def _parser() -> _Parser:
    parser = _Parser(
        prog="tcsched",
        description="Time, tune, inspect, run and export tensor kernels: the ready gemm, conv and\n"
        "pool, or your own from a .tc file.",
        epilog="examples:\n"
        "  tcsched bench gemm --shape 1024,1024,1024\n"
        "  tcsched search matmul.tc --shape M=128,N=512,K=64\n"
        "  tcsched dump gemm --shape 512,512,512 --target sm_80 --format ptx\n\n"
        "'tcsched COMMAND --help' lists a command's flags.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = _commands_of(parser)
    for add in (_bench, _search, _dump, _run, _export, _cache):
        add(commands)
    _command(commands, "doctor", "doctor:doctor", "show the hardware, and which back ends work")
    return parser


def _commands_of(parser: _Parser) -> Any:
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    parser.set_defaults(handler=None, commands=commands.choices)
    return commands


def _command(commands: Any, name: str, handler: str | None, summary: str, more: str = "") -> Any:
    description = f"{summary[0].upper()}{summary[1:]}."
    parser = commands.add_parser(name, help=summary, description=description, epilog=more)
    parser.set_defaults(handler=handler)
    return parser


def _problem(parser: _Parser, *, foreign: bool = False, kernel: str = "use") -> None:
    """The flags that say what to compile, for which device, and with which schedule."""
    parser.add_argument("operator", metavar="OPERATOR", help="gemm, conv, pool, or a .tc file")
    group = parser.add_argument_group("the problem")
    group.add_argument("--shape", help="the sizes; see below")
    group.add_argument(
        "--dtype",
        choices=("float32", "float64", "int8x4", "int8"),
        help="of gemm, conv or pool; int8x4 is int8 (default: float32)",
    )
    group.add_argument(
        "--layout", help="of gemm: NN, NT, TN or TT; T is transposed (default: NT; in run, NN)"
    )
    group.add_argument(
        "--name", help="the kernel's name in its code; in a file of several defs, the one to use"
    )
    place = group.add_mutually_exclusive_group()
    place.add_argument(
        "--device",
        type=_device,
        help="cpu (the default), cuda, a GPU's number as N or cuda:N, or the simulator cuda-sim",
    )
    parser.set_defaults(target=None)
    if foreign:
        place.add_argument(
            "--target",
            help="compile for hardware that need not be here: sm_75 or a later GPU "
            "architecture, or a CPU such as x86-64-v3",
        )
    group = parser.add_argument_group(
        "the schedule", "Without --kernel it is the tuned one, or a predicted one, or the default."
    )
    group.add_argument(
        "--kernel",
        metavar="FILE|TEXT",
        help=f"{kernel} what dump printed with --format schedule or --format params",
    )
    database = group.add_mutually_exclusive_group()
    _database(database)
    database.add_argument(
        "--no-cache", dest="cache", action="store_false", help="use no tuning database"
    )


def _database(parser: Any) -> None:
    parser.add_argument(
        "--cache",
        default=True,
        type=_path,
        metavar="PATH",
        help="use the tuning database PATH.cuda, whatever the device, in place of the default one",
    )


def _metric(parser: _Parser) -> None:
    parser.add_argument(
        "--metric",
        choices=UNITS,
        default="tflops",
        help="how to show a speed (default: tflops)",
    )


def _bench(commands: Any) -> None:
    summary = "time a kernel beside NumPy or PyTorch, and check its results"
    parser = _command(commands, "bench", "bench:bench", summary, _SHAPES)
    _problem(parser)
    parser.add_argument(
        "--suite",
        choices=("custom", "deepbench"),
        default="custom",
        help="the one --shape (the default), or DeepBench's shapes",
    )
    _metric(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON in place of the table")
    form.add_argument("--markdown", action="store_true", help="print the table as Markdown")
    parser.add_argument(
        "--plot", metavar="FILE", help="draw a chart with the roofline, as .svg or .png"
    )


def _search(commands: Any) -> None:
    summary = "measure schedules, and store the fastest for later use"
    more = f"{_SHAPES}\nCtrl-C ends the search, and stores the best so far."
    parser = _command(commands, "search", "search:search", summary, more)
    _problem(parser, kernel="also start from")
    parser.add_argument(
        "--budget",
        type=_seconds,
        metavar="SECONDS",
        help="the time to take (default: 30, and no limit with --exhaustive)",
    )
    parser.add_argument(
        "--exhaustive",
        action="store_true",
        help="try every schedule, the nearest to the default first",
    )
    parser.add_argument("--seed", type=_seed, default=0, help="seeds the choice of candidates")
    _metric(parser)


def _dump(commands: Any) -> None:
    more = (
        "formats:\n"
        "  loops     the scheduled loops\n"
        "  schedule  the scheduling steps, as JSON for --kernel\n"
        "  params    the decisions behind those steps, as JSON for --kernel\n"
        "  passes    the program after each lowering pass\n"
        "  llvm      LLVM IR, for a CPU\n"
        "  asm       assembly, for a CPU\n"
        "  cuda      CUDA C++, for a GPU\n"
        f"  ptx       PTX, for a GPU\n\n{_SHAPES}"
    )
    parser = _command(commands, "dump", "dump:dump", "print a kernel's code or schedule", more)
    _problem(parser, foreign=True)
    parser.add_argument(
        "--format", choices=FORMATS, default="loops", metavar="FORMAT", help="(default: loops)"
    )


def _run(commands: Any) -> None:
    more = (
        "The arrays give the sizes, so --shape is only for what they leave open.\n\n"
        "examples:\n"
        "  tcsched run matmul.tc a.npy b.npy -o c.npy\n"
        "  tcsched run axpy.tc alpha=0.5 X=x.npy Y=y.npy -o Z=z.npy"
    )
    parser = _command(commands, "run", "run:run", "run a kernel on .npy and .npz files", more)
    _problem(parser)
    parser.add_argument(
        "words",
        nargs="*",
        default=[],
        metavar="INPUT",
        help="a .npy file or a number, in order or as NAME=VALUE; or an .npz of named arrays",
    )
    parser.add_argument(
        "-o",
        "--output",
        action="append",
        default=[],
        metavar="FILE",
        help="once for each output, in order or as NAME=FILE (default: NAME.npy, if that is new)",
    )
    parser.add_argument(
        "--force", action="store_true", help="let an output replace an input, or a NAME.npy"
    )


def _export(commands: Any) -> None:
    summary = "write a kernel as an object file or CUDA source, with a C header"
    parser = _command(commands, "export", "export:export", summary, _SHAPES)
    _problem(parser, foreign=True)
    parser.add_argument(
        "-o",
        "--output",
        metavar="PATH",
        help="write PATH.h, and PATH.o or PATH.cu (default: the kernel's name)",
    )
    parser.add_argument(
        "--dynamic",
        metavar="N,M",
        help="sizes of a file's def that the C function takes as arguments",
    )
    parser.add_argument("--force", action="store_true", help="with no -o, replace existing files")


def _cache(commands: Any) -> None:
    summary = "list, merge, export or clear tuning records and compiled kernels"
    actions = _commands_of(_command(commands, "cache", None, summary))
    show = _command(actions, "list", "cache:show", "list the tuned schedules")
    merge = _command(actions, "merge", "cache:merge", "add the records of other tuning databases")
    merge.add_argument("words", nargs="+", metavar="SOURCE", help="a database, or a .json export")
    export = _command(actions, "export", "cache:export", "write the tuning records as JSON")
    export.add_argument("file", metavar="FILE", help="a new .json file, which merge reads")
    clear = _command(
        actions, "clear", "cache:clear", "delete compiled kernels, but no tuning record"
    )
    clear.add_argument(
        "--tuning",
        action="store_true",
        help="delete the tuning records instead; only a new search brings them back",
    )
    for action in (show, merge, export, clear):
        _database(action)


def _device(text: str) -> str:
    if text in DEVICES:
        return text
    if match := re.fullmatch(r"(?:cuda:)?([0-9]{1,4})", text):
        return f"cuda:{int(match[1])}"
    raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda, cuda-sim or a GPU's number")


def _path(text: str) -> str:
    if not os.path.basename(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not the name of a file")
    return text


def _seconds(text: str) -> float:
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def _seed(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,19}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)
