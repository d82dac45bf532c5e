"""A CPU kernel as data, and a kernel made from such data with no need of the compiler."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from tcsched.driver.kernel import Kernel
from tcsched.driver.targets import Cpu
from tcsched.expr.nodes import Buffer, Var
from tcsched.expr.sizes import index_data, index_from
from tcsched.loopnest.schedule import Schedule
from tcsched.runtime.arrays.signature import Signature
from tcsched.runtime.call import Results
from tcsched.runtime.cpu.entry import Object
from tcsched.runtime.safeguard import Extents, Precheck
from tcsched.support.lock import COMPILING

if TYPE_CHECKING:
    from tcsched.expr.stage import Program
    from tcsched.loopnest.nest import LoopNest

Sizes = Mapping[Var, int]


def _buffer_data(buffer: Buffer) -> list[Any]:
    strides = buffer.strides and [*map(index_data, buffer.strides)]
    return [buffer.name, buffer.dtype.label, [*map(index_data, buffer.shape)], strides]


def _buffers_from(data: Sequence[Any]) -> tuple[Buffer, ...]:
    return tuple(
        Buffer(name, dtype, [*map(index_from, shape)], strides and [*map(index_from, strides)])
        for name, dtype, shape, strides in data
    )


def _extents_data(extents: Extents) -> list[Any]:
    return [[*map(index_data, stage)] for stage in extents]


def _extents_from(data: Sequence[Any]) -> Extents:
    return [[*map(index_from, stage)] for stage in data]


def _precheck_data(precheck: Precheck) -> list[Any]:
    return [_extents_data(precheck.extents), precheck.is_final]


def _precheck_from(data: Sequence[Any], program: Callable[[], Program]) -> Precheck:
    def made() -> Program:
        precheck = Precheck.of(program())
        assert precheck is not None
        return precheck.program()

    return Precheck(made, _extents_from(data[0]), data[1])


def kernel_data(kernel: Kernel) -> tuple[dict[str, Any], bytes]:
    """What `StoredKernel` takes, for a kernel of this computer."""
    signature, nest, backend = kernel._signature, kernel._nest, kernel._backend
    assert isinstance(backend, Cpu)
    from tcsched.loopnest.nest import state_of

    data = {
        "inputs": [*map(_buffer_data, signature.inputs)],
        "outputs": [*map(_buffer_data, signature.outputs)],
        "sizes": [var.name for var in signature.sizes],
        "fixed": dict(signature.fixed),
        "neutral": kernel._results.neutral,
        "unreset": kernel._results.unreset,
        "schedule": kernel.schedule.to_json(),
        "is_proved": not state_of(nest).unproved_sizes(),
        "object": backend.object[1:],
        "precheck": backend.precheck and _precheck_data(backend.precheck),
        "updating": _extents_data(backend.updating),
    }
    return data, backend.object.code


class StoredKernel(Kernel):
    """It builds its program and its loops again only for what the data does not answer.

    `is_accepted` says whether some sizes are already known to pass the program's guard.
    """

    def __init__(
        self,
        data: Mapping[str, Any],
        code: bytes,
        program: Callable[[], Program],
        is_accepted: Callable[[Sizes], bool],
    ) -> None:
        # These hold no reference to the kernel, so that dropping it unmaps its code at once.
        @cache
        def built() -> Program:
            with COMPILING:
                return program()

        @cache
        def steps() -> Schedule:
            with COMPILING:
                return Schedule.from_json(data["schedule"])

        @cache
        def nest() -> LoopNest:
            with COMPILING:
                from tcsched.loopnest.nest import LoopNest

                return LoopNest(built()).apply(steps())

        def guard(sizes: Sizes) -> None:
            if not is_accepted(sizes) and (check := built().guard):
                check(sizes)

        self._built, self._steps, self._get_nest = built, steps, nest
        self._is_proved = data["is_proved"]
        inputs, outputs = _buffers_from(data["inputs"]), _buffers_from(data["outputs"])
        sizes, fixed = tuple(map(Var, data["sizes"])), tuple(data["fixed"].items())
        signature = Signature(inputs, outputs, sizes, fixed, guard if sizes else None)
        self._start(Results(signature, data["neutral"], data["unreset"]), "cpu")
        stored = Object(code, *data["object"])
        precheck = data["precheck"] and _precheck_from(data["precheck"], built)
        updating = _extents_from(data["updating"])
        from tcsched.loopnest.nest import state_of

        self._backend = Cpu(
            inputs,
            outputs,
            lambda: state_of(nest()).lower_for_cpu(),
            precheck,
            updating,
            stored=stored,
        )

    @property
    def _nest(self) -> LoopNest:
        return self._get_nest()

    @property
    def _program(self) -> Program:
        return self._built()

    @property
    def schedule(self) -> Schedule:
        """The steps that gave this kernel its loops."""
        return self._steps()

    def _check_sizes(self, sizes: Sizes) -> None:
        if not self._is_proved:
            super()._check_sizes(sizes)
