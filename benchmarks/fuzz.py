"""Checks random programs, schedules and damaged text, one seed at a time.

Run it from the repository's root: python -m benchmarks.fuzz programs --seeds 10000 --workers 2

  programs      defs from the grammar, on views, against an interpreter in NumPy
  large         operators at real sizes, for every named processor, against NumPy
  mutants       damaged sources and stored schedules: each is accepted or raises tc.Error
  steps         random primitives, with the nest checked after each
  points        points of the CPU's schedule space
  gpu-steps     random primitives for a GPU
  gpu-layers    layers in random tiles of blocks and threads
  gpu-products  matrix products on plain, dot and matrix instructions
  gpu-points    points of the GPU's schedule space
"""

import argparse
import itertools
import math
import os
import sys
import tempfile
import time
from collections import Counter
from functools import partial

from tests.fuzz.workers import outcomes

MODES = [line.split()[0] for line in __doc__.splitlines() if line.startswith("  ")]


def check(options: argparse.Namespace, seed: int, counts: Counter[tuple[str, str]]) -> None:
    """Runs in a worker, which imports only what its mode needs."""
    if options.mode == "programs":
        from tests.fuzz.programs import check_program

        check_program(seed, counts, options.gpu, options.gpu_share)
    elif options.mode == "large":
        from tests.fuzz.large.runs import check_case

        check_case(seed, counts, options.slow)
    elif options.mode == "mutants":
        from tests.fuzz import mutants

        counts["sources", mutants.check_source(seed) or "checked"] += 1
        counts["schedules", mutants.check_schedule(seed) or "checked"] += 1
    elif options.mode == "points":
        from tests.autoschedule.cpu.test_space import check_random_program

        check_random_program(seed)
    elif options.mode == "gpu-points":
        from tests.autoschedule.gpu import points

        points.check_random_program(seed, options.gpu)
        if seed % 4 == 0:
            points.check_sampled_operator(seed // 4, options.gpu)
    else:
        check_steps(options, seed, counts)


def check_steps(options: argparse.Namespace, seed: int, counts: Counter[tuple[str, str]]) -> None:
    from tests.codegen.cuda import random_kernels, random_layers
    from tests.loopnest.random_steps import Tally, check_seed

    tally = Tally()
    {
        "steps": check_seed,
        "gpu-steps": partial(random_kernels.check_program, target=options.gpu),
        "gpu-layers": partial(random_layers.check_layer, target=options.gpu),
        "gpu-products": partial(random_kernels.check_product, target=options.gpu),
    }[options.mode](seed, tally)
    counts.update({("tried", name): count for name, count in tally.tried.items()})
    counts.update({("accepted", name): count for name, count in tally.accepted.items()})
    counts["refused", "when compiled or called"] += len(tally.late)


def report(counts: Counter[tuple[str, str]]) -> None:
    for section, rows in itertools.groupby(sorted(counts.items()), lambda row: row[0][0]):
        found = {name: count for (_, name), count in rows}
        listed = ", ".join(f"{name} {count:,}" for name, count in found.items())
        print(f"{section} ({sum(found.values()):,}): {listed}\n")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("mode", choices=MODES)
    add("--first", type=int, default=0, help="the first seed")
    add("--seeds", type=int, help="stop after this many; 1,000 unless --seconds is given")
    add("--seconds", type=float, default=math.inf, help="start no seed after this long")
    add("--workers", type=int, default=1, help="processes")
    add("--threads", type=int, default=3, help="threads of a kernel, in each process")
    add("--patience", type=float, default=120, help="seconds after which a seed is a hang")
    add("--slow", type=float, default=2, help="seconds to compile a statement of a large case")
    add("--gpu", default="cuda-sim", help="the GPU target: cuda-sim, or cuda for a real one")
    add("--gpu-share", type=float, help="of programs; 0.15 on the simulator and 1 on a GPU")
    options = parser.parse_args()
    if options.gpu_share is None:
        options.gpu_share = 0.15 if options.gpu == "cuda-sim" else 1
    if options.seeds is None and options.seconds == math.inf:
        options.seeds = 1000
    began, counts, failed, done = time.monotonic(), Counter[tuple[str, str]](), [], 0
    seeds = itertools.takewhile(
        lambda _: time.monotonic() - began < options.seconds,
        itertools.islice(itertools.count(options.first), options.seeds),
    )
    again = f"python -m benchmarks.fuzz {options.mode} --threads {options.threads}"
    again += f" --gpu {options.gpu} --gpu-share {options.gpu_share} --seeds 1 --first"
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TCSCHED_CACHE_DIR"] = folder  # these kernels are of no use afterwards
        os.environ["TCSCHED_NUM_THREADS"] = str(options.threads)
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        for seed, more, failure in outcomes(
            partial(check, options), seeds, options.workers, options.patience
        ):
            counts.update(more)
            done += 1
            if failure:
                failed.append(seed)
                print(f"FAILED: {again} {seed}\n{failure}\n", flush=True)
    report(counts)
    spent = os.times().children_user + os.times().children_system
    print(f"{done:,} seeds from {options.first}, in {spent:.0f} s of CPU time")
    print(f"failed: {sorted(failed) or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
