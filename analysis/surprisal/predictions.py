"""SyntaxGym's prediction formulas. As there, & and | bind alike, from the left, and numbers are in bits."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

MAX_FORMULA = 5_000
_GRAMMAR = r"""
?start: logical
?logical: comparison | logical JOINS comparison -> operation
?comparison: sum | sum COMPARES sum -> operation
?sum: atom | sum ADDS atom -> operation
?atom: REGION | NUMBER | ADDS NUMBER -> signed | "[" logical "]" | "(" logical ")"
REGION.2: /\(\s*(\d{1,6}|\*)\s*;\s*%[^%]+%\s*\)/
NUMBER: /\d+\.?\d*|\.\d+/
JOINS: /[&|]/
COMPARES: /[<>=]/
ADDS: /[-+]/
%ignore /\s+/
"""
_OPERATIONS: dict[str, Any] = {
    "+": operator.add,
    "-": operator.sub,
    "<": operator.lt,
    ">": operator.gt,
    "=": functools.partial(np.isclose, rtol=1e-5, atol=1e-3),
    "&": operator.and_,
    "|": operator.or_,
}


@functools.cache
def _parser() -> Any:
    import lark

    return lark.Lark(_GRAMMAR, parser="lalr")


def holds(formula: str, region_surprisal: xr.DataArray) -> np.ndarray:
    """For each item. Raises ValueError, with the cause, for a formula that cannot be evaluated."""
    import lark

    if len(formula) > MAX_FORMULA:
        raise ValueError(f"it is over the limit of {MAX_FORMULA:,} characters")
    try:
        tree = _parser().parse(formula)
    except lark.UnexpectedInput as error:
        raise ValueError(f"it is no formula from {formula[error.pos_in_stream or 0 :][:20]!r} on") from None
    bits = region_surprisal.transpose("condition", "region", "item") / np.log(2)
    values: dict[int, Any] = {}

    def value(node: Any) -> Any:
        return values[id(node)] if isinstance(node, lark.Tree) else _leaf(node, bits)

    for node in tree.iter_subtrees() if isinstance(tree, lark.Tree) else ():  # children first, with no recursion
        if node.data == "signed":
            values[id(node)] = np.float64("".join(map(str, node.children)))
            continue
        left, symbol, right = value(node.children[0]), str(node.children[1]), value(node.children[2])
        if any((side.dtype == bool) != (symbol in "&|") for side in (left, right)):
            raise ValueError(f"{symbol} needs {'a comparison' if symbol in '&|' else 'a number'} on each side")
        values[id(node)] = _OPERATIONS[symbol](left, right)
    if value(tree).dtype != bool:
        raise ValueError("it compares nothing")
    return np.broadcast_to(value(tree), bits.sizes["item"])


def _leaf(token: Any, bits: xr.DataArray) -> Any:
    if token.type == "NUMBER":
        return np.float64(token)
    region, condition = token.strip("()").partition(";")[0].strip(), token.split("%")[1]
    if condition not in bits["condition"].values:
        raise ValueError(f"the suite has no condition {condition!r:.60}")
    if region != "*" and not 1 <= int(region) <= bits.sizes["region"]:
        raise ValueError(f"the suite has no region {region}")
    own = bits.sel(condition=condition).values
    return np.nansum(own, axis=0) if region == "*" else own[int(region) - 1]


def fault(formula: str, conditions: Sequence[str], regions: int) -> str | None:
    """Why it could not be evaluated in such a suite."""
    blank = np.zeros((len(conditions), regions, 1))
    try:
        holds(formula, xr.DataArray(blank, {"condition": [*conditions]}, ["condition", "region", "item"]))
    except ValueError as problem:
        return str(problem)
    return None
