"""The limits on a schedule. docs/primitives.md lists them, and `size` enforces those on a tree."""

MAX_FACTOR = 2**31
MAX_STEPS = 20_000
MAX_JSON_CHARACTERS = 2**23
MAX_NAME = 16_384  # characters; each round of split and fuse doubles a loop's name
MAX_ARGUMENTS = 256  # of a step, and entries in one of its lists

MAX_DEPTH = 64
MAX_STATEMENTS = 8192
MAX_COPIES = 256  # of one statement; each tail can double them
MAX_HINTS = 64  # on one loop
MAX_ITERATIONS = 2**62  # which also keeps the coefficients of every index within 64 bits
MAX_INDEX = 2000  # operations in the subscripts and the guard that the loops give one statement
MAX_MASKS = 8  # on one index of a statement; each about triples the time of lowering
MAX_LOCAL = 2**40  # elements, so that the bytes of every thread's copy stay inside 64 bits

# The statements and operations that one unrolled loop writes out, with the loops inside it. The
# CPU takes fewer, as LLVM's time grows with the square of a straight run of code.
MAX_UNROLLED, MAX_UNROLLED_ON_CPU = (4096, 2**18), (1024, 2**16)

# The work of one step, in the units of `bounds.effort`. The proof of a long program gets more.
STEP_WORK, WORK_PER_STATEMENT = 2_500_000, 80_000
