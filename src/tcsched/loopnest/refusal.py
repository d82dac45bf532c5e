"""Why a step cannot be taken, and the steps that might be taken in its place."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tcsched.loopnest.schedule import Step
from tcsched.verify.violation import Violation

# Steps to take in place of a refused one. A mapping stands for the refused step with those options
# changed, or left out if None. A last argument `...` stands for any loop of the tensor's readers.
Proposal = Sequence[Step | Mapping[str, object]]


@dataclass(eq=False)
class Refusal(Exception):
    """Why a step cannot be taken, and what to do instead. The caller adds which step it was.

    A `fix` that suggests calls lists them in `proposals`, and is shown only if one is accepted.
    `blames` names tensors and loops whose earlier steps are in the way, for `history` to move.
    """

    reason: str
    fix: str = ""
    blames: Collection[str] = ()
    proposals: Sequence[Proposal] = ()
    violation: Violation | None = None  # what the verifier found; `advice` adds the fix for it


def split_then(loop: str, primitive: str, *args: str, factor: int = 2) -> Proposal:
    """Splits a loop, and takes a step on its inner part."""
    return [Step("split", (loop, factor)), Step(primitive, (f"{loop}_inner", *args))]
