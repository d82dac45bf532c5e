"""How a GPU's matrix instruction spreads its results over the lanes of a warp."""

from __future__ import annotations

from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Expr, Node, Var, node
from tcsched.expr.traverse import rewrite, substitute

# A lane holds the results in rows GROUP and GROUP + 8, and columns 2 * PAIR and 2 * PAIR + 1.
GROUP, PAIR = Var("lane:group"), Var("lane:pair")


@node
class WarpTile(Node):
    """The loops of one matrix instruction."""

    lane: Var
    half: Var
    column: Var
    term: Var

    def apart(self, expr: Expr) -> Expr:
        """`expr` in terms of GROUP and PAIR, in place of the lane."""
        facts = Facts().within(GROUP, 0, 8).within(PAIR, 0, 4)

        def by_group(item: Node) -> Node:
            """Undoes the canonical form of a test on `lane / 4`, which has no division."""
            slack = arith.slack(item) if isinstance(item, Expr) else None
            if slack is None or PAIR not in slack.variables:
                return item
            coarse = facts.simplify(arith.div(slack, 4))
            return item if PAIR in coarse.variables else arith.nonnegative(coarse)

        split_up = substitute(expr, {self.lane: arith.add(arith.mul(GROUP, 4), PAIR)})
        return rewrite(facts.simplify(split_up), by_group)

    def by_rows(self, expr: Expr) -> bool:
        return self.apart(expr).variables.isdisjoint((PAIR, self.column))

    def by_columns(self, expr: Expr) -> bool:
        return self.apart(expr).variables.isdisjoint((GROUP, self.half))
