"""Branches of a tree, end to end in one row of a forward with no padding; and the attention windows that masks obey."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch

from .plan import inputs
from .prefixes import Tree
from .wire import Branching

Windows = dict[str, int | None]  # the attention window of each type of layer
Places = dict[int, int]  # some of a tree's nodes, each with its index in a forward
T = TypeVar("T")


def in_window(kind: str, window: int | None, attending: np.ndarray, attended: np.ndarray) -> np.ndarray:
    """Whether each attending token's window holds each attended one, given their depths in the tree, from 1.

    A window counts tokens along a sequence, not position ids. It slides, unless it is one of a row of fixed chunks.
    """
    if window and kind == "chunked_attention":
        return (attending[:, None] - 1) // window == (attended - 1) // window
    return attending[:, None] - attended < (window or np.inf)


def in_rows(items: Iterable[T], length: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """Divide items, in order, among rows of at most so many tokens. A longer item has a row to itself."""
    row: list[T] = []
    tokens = 0
    for item in items:
        if row and tokens + length(item) > most:
            yield row
            row, tokens = [], 0
        row.append(item)
        tokens += length(item)
    yield row


def places_of(branches: Iterable[Sequence[int]]) -> Iterator[Places]:
    """Where each branch's nodes lie, when the branches are laid end to end."""
    start = 0
    for branch in branches:
        yield {node: at for at, node in enumerate(branch, start)}
        start += len(branch)


def branching(visible: dict[str, np.ndarray], context: np.ndarray) -> Branching:
    """That of a forward which skips no block and leaves nothing. Each mask is (row, token, context + token)."""
    masks = {kind: torch.from_numpy(mask)[:, None] for kind, mask in visible.items()}
    return Branching(
        visible=masks, context=torch.from_numpy(context), resumes=None, origins=None, holds=[], extends=False, stem=()
    )


def packed(
    tree: Tree, ancestry: np.ndarray, windows: Windows, past: Sequence[int], branches: Sequence[Sequence[int]]
) -> tuple[dict[str, torch.Tensor], Branching]:
    """The model's arguments, and the branching, of a forward of these branches.

    Each branch sees itself, and its other ancestors among the nodes `past`, whose keys and values the kernel holds.
    """
    nodes = np.concatenate(branches)
    branch_of = np.repeat(np.arange(len(branches)), [len(branch) for branch in branches])
    is_in_branch = np.zeros((len(branches), len(ancestry)), bool)
    is_in_branch[branch_of, nodes] = True
    earlier = np.array(past, dtype=int)
    in_past = (ancestry[nodes] & ~is_in_branch[branch_of])[:, earlier]
    in_branch = ancestry[np.ix_(nodes, nodes)] & (branch_of == branch_of[:, None])
    context = np.flatnonzero(in_past.any(axis=0))
    seen = np.hstack([in_past[:, context], in_branch])
    depth = ancestry.sum(axis=1)
    depths = depth[nodes], depth[[*earlier[context], *nodes]]
    visible = {kind: (seen & in_window(kind, size, *depths))[None] for kind, size in windows.items()}
    tokens, positions = np.array([tree.tokens, tree.positions])[:, None, nodes]
    return inputs(tokens, positions, np.ones_like(tokens)), branching(visible, context[None])
