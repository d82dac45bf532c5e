from collections import Counter

from tcsched.loopnest.steps import PRIMITIVES
from tests.fuzz import mutants


def test_a_mutated_source_works_or_is_refused():
    reached = Counter(mutants.check_source(seed, seconds=0) for seed in range(700))
    assert min(reached[stage] for stage in ("refused", "defined", "nest", "evaluated")) > 10


def test_a_mutated_schedule_keeps_the_result_or_is_refused():
    reached = Counter(mutants.check_schedule(seed, seconds=0) for seed in range(600))
    assert min(reached[stage] for stage in ("refused", "loaded", "applied")) > 20


def test_every_primitive_is_mutated():
    used = {step.name for case in mutants.schedules() for step in case.nests[-1].schedule}
    assert used == PRIMITIVES.keys()
