"""Make a query's edits, and its reads, in forwards that compute some of a tree's nodes."""

from __future__ import annotations

from collections.abc import Callable

from ..job.prompts import Span
from ..job.queries import Query
from . import answers
from .answers import Location
from .packing import Places
from .plan import Answer, Keep, Output, Step, Width
from .prefixes import Tree

Locate = Callable[[int], Location]  # finds a tree's node


def edits_of(query: Query, tree: Tree, step: Step, places: Places, keep: Keep, width: Width) -> list[Output]:
    """Make a query's edits in a step. Gives the norm of each, over its site's own tokens."""
    path = tree.path(query.prompt)
    norms = [step.write(edit, [places[path[index]] for index in edit.site.at], keep, width) for edit in query.edits]
    for whole, edit in query.later_edits():
        step.write(edit, [places[node] for node in tree.nodes(Span(whole, edit.site.at))], keep, width)
    return norms


def give(tree: Tree, step: Step, places: Places, keep: Keep, width: Width) -> None:
    """Make the given edits of these nodes in a step."""
    for node in places if tree.given else ():
        for edit, nodes in tree.given.get(node, ()):
            step.give(edit, [places[each] for each in nodes], keep, width)


def scores_of(query: Query, tree: Tree, locate: Locate, locate_unpatched: Locate | None = None) -> Answer:
    """Ask for what a query reads from the logits. Only a divergence needs `locate_unpatched`."""
    path = tree.path(query.prompt)
    return answers.scores_of(
        query,
        lambda index: locate(path[index]),
        lambda candidate: [locate(node) for node in tree.predicting(query.prompt, candidate)],
        (lambda prompt: locate_unpatched(tree.path(prompt)[-1])) if locate_unpatched else None,
    )
