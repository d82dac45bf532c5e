"""Times the first calls of a new process, and prints the seconds as JSON. calls.py starts it.

Its argument is a JSON list of [source, [the .npy file of each input]]. It imports as little as it
can, so that no part of the cost of `import tcsched` is paid before the clock starts.
"""

import sys
from time import perf_counter


def timed(action, *arguments):
    start = perf_counter()
    return action(*arguments), perf_counter() - start


def main():
    np, numpy_seconds = timed(__import__, "numpy")
    tc, import_seconds = timed(__import__, "tcsched", None, None, ["define"])  # loaded lazily
    import json

    rows = []
    for source, files in json.loads(sys.argv[1]):
        inputs = [np.load(file) for file in files]
        op, define = timed(tc.define, source)
        first, again = (timed(op, *inputs)[1] for _ in range(2))
        times = {"define": define, "first": first, "again": again}
        rows.append({"numpy": numpy_seconds, "import": import_seconds, **times})
    print(json.dumps(rows))


if __name__ == "__main__":
    main()
