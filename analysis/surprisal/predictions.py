"""SyntaxGym's prediction formulas. As there, & and | bind alike, from the left, and numbers are in bits."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

MAX_FORMULA = 5_000
# A REGION is (3;%reduced%): a region's number, or * for all of them, and a condition's name between percent signs.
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
    """Evaluate a formula for each item, given surprisal in nats by condition, region and item.

    Raises ValueError, with the cause, for a formula that cannot be evaluated.
    """
    import lark

    if len(formula) > MAX_FORMULA:
        raise ValueError(f"it is over the limit of {MAX_FORMULA:,} characters")
    try:
        tree = _parser().parse(formula)
    except lark.UnexpectedInput as error:
        raise ValueError(f"it is no formula from {formula[error.pos_in_stream or 0 :][:20]!r} on") from None
    bits = region_surprisal.transpose("condition", "region", "item") / np.log(2)
    values: dict[int, Any] = {}  # of the subtrees that are done, by their id

    def value(node: Any) -> Any:
        return values[id(node)] if isinstance(node, lark.Tree) else _leaf(node, bits)

    subtrees = tree.iter_subtrees() if isinstance(tree, lark.Tree) else ()  # children first, with no recursion
    for node in subtrees:
        if node.data == "signed":
            values[id(node)] = np.float64("".join(map(str, node.children)))
            continue
        left = value(node.children[0])
        symbol = str(node.children[1])
        right = value(node.children[2])
        is_logical = symbol in "&|"
        if any((side.dtype == bool) != is_logical for side in (left, right)):
            raise ValueError(f"{symbol} needs {'a comparison' if is_logical else 'a number'} on each side")
        values[id(node)] = _OPERATIONS[symbol](left, right)
    if value(tree).dtype != bool:
        raise ValueError("it compares nothing")
    return np.broadcast_to(value(tree), bits.sizes["item"])


def _leaf(token: Any, bits: xr.DataArray) -> Any:
    """Give a number's value, or a region's surprisal in each item. Raises ValueError if the suite lacks it."""
    if token.type == "NUMBER":
        return np.float64(token)
    region = token.strip("()").partition(";")[0].strip()
    condition = token.split("%")[1]
    if condition not in bits["condition"].values:
        raise ValueError(f"the suite has no condition {condition!r:.60}")
    if region != "*" and not 1 <= int(region) <= bits.sizes["region"]:
        raise ValueError(f"the suite has no region {region}")
    by_region = bits.sel(condition=condition).values
    return np.nansum(by_region, axis=0) if region == "*" else by_region[int(region) - 1]


def fault(formula: str, conditions: Sequence[str], regions: int) -> str | None:
    """Say why a formula could not be evaluated in a suite with these conditions and so many regions, or give None."""
    blank = np.zeros((len(conditions), regions, 1))
    try:
        holds(formula, xr.DataArray(blank, {"condition": [*conditions]}, ["condition", "region", "item"]))
    except ValueError as problem:
        return str(problem)
    return None
