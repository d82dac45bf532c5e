"""Names the parts of the language that a case uses, so that a run can show what it covered."""

from tests.builtin_truths import ARITY
from tests.fuzz.dtypes import NUMPY
from tests.fuzz.tree import Apply, Read, reads_a_tensor, walk


def features(case):
    definition = case.definition
    targets = [x.left.tensor for x in definition.statements]
    shapes = [x.shape for x in case.inputs if type(x) is not int]
    found = {x.dtype for x in definition.parameters}
    found |= {f"rank {len(x.shape)}" for x in case.expected.values()}
    tests = {
        "several results": len(definition.results) > 1,
        "declared result": any(x.dtype for x in definition.results),
        "temporary": len(set(targets)) > len(definition.results),
        "update": len(set(targets)) < len(targets),
        "scalar": () in shapes,
        "integer parameter": len(shapes) < len(case.inputs),
        "empty input": any(0 in shape for shape in shapes),
        "broadcast input": any(
            stride == 0 and extent > 1
            for x in case.inputs
            if type(x) is not int and x.size
            for stride, extent in zip(x.strides, x.shape, strict=True)
        ),
        "outputs=": case.given is not None,
        "continues from outputs=": case.given,
        "dynamic=": case.dynamic,
        "sum of small integers": any("sum" in (x.marks or ()) for x in case.expected.values()),
        "over 50,000 points": case.points > 50_000,
    }
    found |= {name for name, holds in tests.items() if holds}
    for statement in definition.statements:
        found |= {name for name in ("ranges", "lets", "exists") if getattr(statement, name)}
        found |= {statement.assign, *["scatter"] * statement.expanded().is_scatter}
        for node in walk(statement.expanded().value):
            if isinstance(node, Read) and any(map(reads_a_tensor, node.args)):
                found.add("gather")
            if isinstance(node, Apply):
                found.add(
                    "cast" if node.op in NUMPY else "builtin" if node.op in ARITY else node.op
                )
    return found
