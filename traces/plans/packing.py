"""Branches of a tree, end to end in one row of a forward with no padding; and the attention windows that masks obey."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from .plan import inputs
from .prefixes import Tree
from .wire import Branching

Windows = dict[str, int | None]  # the attention window of each type of layer


def in_window(kind: str, window: int | None, attending: np.ndarray, attended: np.ndarray) -> np.ndarray:
    """Whether each attending token's window holds each attended one, given their depths in the tree, from 1.

    A window counts tokens along a sequence, not position ids. It slides, unless it is one of a row of fixed chunks.
    """
    if window and kind == "chunked_attention":
        return (attending[:, None] - 1) // window == (attended - 1) // window
    return attending[:, None] - attended < (window or np.inf)


def packed(
    tree: Tree, ancestry: np.ndarray, windows: Windows, past: Sequence[int], branches: Sequence[Sequence[int]]
) -> tuple[dict[str, torch.Tensor], Branching]:
    """The model's arguments, and the branching, of a forward of these branches. It skips no block and leaves nothing.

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
    how = Branching(
        visible={
            kind: torch.from_numpy(seen & in_window(kind, size, *depths))[None, None] for kind, size in windows.items()
        },
        context=torch.from_numpy(context)[None],
        resumes=None,
        origins=None,
        holds=[],
        extends=False,
        stem=(),
    )
    tokens, positions = np.array([tree.tokens, tree.positions])[:, None, nodes]
    return inputs(tokens, positions, np.ones_like(tokens)), how
