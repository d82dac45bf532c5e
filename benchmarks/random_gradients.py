"""Compares the derived gradients of random defs with finite differences, to the second order.

python -m benchmarks.random_gradients 0 1000 --target cpu
"""

import argparse
import sys
import traceback

from tests.autodiff.random_programs import check_seed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="one past the last seed")
    parser.add_argument("--target", default="reference", help="where the gradients are computed")
    flags = parser.parse_args()
    first = second = failed = 0
    for seed in range(flags.start, flags.stop):
        try:
            counts = check_seed(seed, flags.target)
            first, second = first + counts[0], second + counts[1]
        except Exception:
            failed += 1
            print(traceback.format_exc(limit=-3), flush=True)
        if (seed + 1) % 10 == 0 or seed + 1 == flags.stop:
            agreed = f"{first} first and {second} second derivatives agreed"
            print(f"to seed {seed}: {failed} defs failed; {agreed}", flush=True)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
