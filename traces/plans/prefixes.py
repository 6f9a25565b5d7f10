"""Prompts as a prefix tree, with one node for each distinct token in context."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..job.edits import Edit, Formula, Operand
from ..job.prompts import Prompt, Span
from ..job.queries import Query
from ..job.reads import Candidate

Key = tuple[Any, ...]  # names a set of edits


@dataclass
class Tree:
    """A node is an index into the three lists, and comes after its parent. Asking for a path adds what it lacks.

    A token is another node where it has other given edits, and so are all that follow it.
    """

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)  # -1 for a prompt's first token
    given: dict[int, list[tuple[Edit, list[int]]]] = field(default_factory=dict)  # each with its nodes, by the first
    _children: dict[Key, int] = field(default_factory=dict)  # by parent, token, position and any given edits
    _paths: dict[Prompt, list[int]] = field(default_factory=dict)

    def path(self, prompt: Prompt) -> list[int]:
        """The node of each of a prompt's tokens."""
        if prompt not in self._paths:
            starting: dict[int, list[Edit]] = {}  # the given edits, by their first token
            for edit in prompt.given_in_parts:
                starting.setdefault(edit.site.at[0], []).append(edit)
            path = []
            parent = -1
            for index, (token, position) in enumerate(zip(prompt.tokens, prompt.positions, strict=True)):
                given = [self._given_key(prompt, edit) for edit in starting.get(index, ())]
                node = self._children.setdefault((parent, token, position, *given), len(self.tokens))
                if node == len(self.tokens):
                    self.tokens.append(token)
                    self.positions.append(position)
                    self.parents.append(parent)
                path.append(node)
                parent = node
            for index, edits in starting.items():
                self.given[path[index]] = [(edit, [path[each] for each in edit.site.at]) for edit in edits]
            self._paths[prompt] = path
        return self._paths[prompt]

    def _given_key(self, prompt: Prompt, edit: Edit) -> Key:
        """It has the edit's later tokens, since a change may mix those into the first."""
        return (
            edit.site,
            prompt.tokens[edit.site.at[0] : edit.site.at[-1] + 1],
            self._operand_key(edit.change),
            edit.within,
        )

    def sources_of_given(self) -> set[int]:
        """The nodes whose states the given edits need."""
        spans = {span for edits in self.given.values() for edit, _ in edits for span in edit.sources}
        return {node for span in spans for node in self.nodes(span)}

    def nodes(self, span: Span) -> tuple[int, ...]:
        path = self.path(span.prompt)
        return tuple(path[index] for index in span.at)

    def predicting(self, prompt: Prompt, candidate: Candidate) -> list[int]:
        """The nodes that predict a candidate's tokens. Its last token needs no node."""
        fed = candidate.tokens[:-1]
        return self.path(prompt.followed_by(fed) if fed else prompt)[prompt.last :]

    def nodes_needed(self, query: Query, start: int = 0) -> set[int]:
        """The nodes of a query's prompt from token `start` onward, and those that predict its candidates."""
        continuations = (self.predicting(query.prompt, candidate) for candidate in query.candidates)
        return set(self.path(query.prompt)[start:]).union(*continuations)

    def ancestry(self) -> np.ndarray:
        """[i, j] is true where node j is node i or one of its ancestors."""
        matrix = np.eye(len(self.tokens), dtype=bool)
        for node, parent in enumerate(self.parents):
            if parent >= 0:
                matrix[node] |= matrix[parent]
        return matrix

    def edits_key(self, query: Query) -> Key:
        """A key for a query's edits, which is empty if it has none.

        It holds the tree's nodes in place of prompts. So queries that differ only after the patched tokens get the
        same key, and share one patched pass.
        """
        keys = []
        for prompt, edit in [(query.prompt, edit) for edit in query.edits] + query.later_edits():
            recipient = self.nodes(Span(prompt, edit.site.at))
            keys.append((edit.site, recipient, self._operand_key(edit.change), edit.within))
        return tuple(keys)

    def _operand_key(self, operand: Operand) -> Hashable:
        """The operand, with nodes in place of each span in it."""
        match operand:
            case Formula():
                return type(operand), *map(self._operand_key, operand.operands.values())
            case Span():
                return self.nodes(operand)
            case _:
                return operand
