"""A damaged rewrite is refused, or gives the program's result on the evaluator."""

from collections import Counter
from typing import get_args

from tcsched.expr.derivation import Witness
from tests.verify.mutants import check_seed


def test_an_accepted_mutant_is_right():
    verdicts = Counter()
    for seed in range(40):
        check_seed(seed, verdicts)
    # Refusing everything would also pass, and so would leaving it all to the proof of the loops.
    for witness in get_args(Witness):
        assert verdicts[witness, None] >= 5
        assert verdicts[witness, "rewrite"] >= 20
