"""Why a step cannot be taken, and the steps that might be taken in its place."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tcsched.loopnest.schedule import Step

# Steps to take in place of a refused one. A mapping stands for that step with these options, where
# None leaves one out; `...` as a step's last argument stands for some loop of the tensor's readers.
Way = Sequence[Step | Mapping[str, object]]


class Refusal(Exception):
    """Why a step cannot be taken, and what to do instead. `LoopNest` adds the step.

    A `fix` that proposes calls lists them in `ways`, and is shown only if one of those is accepted.
    `blames` names tensors and loops whose earlier steps are in the way.
    """

    def __init__(
        self,
        reason: str,
        fix: str = "",
        example: str = "",
        blames: Iterable[str] = (),
        ways: Sequence[Way] = (),
    ) -> None:
        super().__init__(reason)
        self.reason, self.fix, self.example, self.blames = reason, fix, example, frozenset(blames)
        self.ways = ways


def by_halves(loop: str, primitive: str, *args: str, factor: int = 2) -> Way:
    """Splits a loop, and takes a step on its inner part."""
    return [Step("split", (loop, factor)), Step(primitive, (f"{loop}_inner", *args))]
