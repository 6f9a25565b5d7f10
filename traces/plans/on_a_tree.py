"""Make a query's edits, and its reads, in forwards that compute some of a tree's nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..job.prompts import Span
from ..job.queries import Query
from . import answers, patterns
from .answers import Location
from .packing import Places
from .plan import Answer, Keep, Output, Step, Width
from .prefixes import Tree

Locate = Callable[[int], Location]  # finds a tree's node


def edits_of(query: Query, tree: Tree, step: Step, places: Places, keep: Keep, width: Width) -> list[Output]:
    """Make a query's edits in a step. Gives the norm of each, over its site's own tokens."""
    norms = []
    for prompt, edit in [(query.prompt, edit) for edit in query.edits] + query.later_edits():
        nodes = tree.nodes(Span(prompt, edit.site.at))
        if edit.site.component == "pattern":
            patterns.write(edit, _attending(tree, step, places, edit.site.at, nodes), keep)
        else:
            norms.append(step.write(edit, [places[node] for node in nodes], keep, width))
    return norms[: sum(edit.site.component != "pattern" for edit in query.edits)]


def give(tree: Tree, step: Step, places: Places, keep: Keep, width: Width) -> None:
    """Make the given edits of these nodes in a step."""
    for node in places if tree.given else ():
        for edit, nodes in tree.given.get(node, ()):
            if edit.site.component == "pattern":
                patterns.write(edit, _attending(tree, step, places, edit.site.at, nodes), keep)
            else:
                step.give(edit, [places[each] for each in nodes], keep, width)


def _attending(tree: Tree, step: Step, places: Places, at: Sequence[int], nodes: Sequence[int]) -> patterns.Attending:
    """For the tokens at these indices, which are these nodes."""
    return lambda index: attending(tree, step, places, nodes[at.index(index)])


def attending(tree: Tree, step: Step, places: Places, node: int) -> tuple[Step, int, list[int]]:
    """A node's step, its place there, and the attention's column for each of its ancestors and then for itself.

    `places` has the node's own branch. Its other ancestors are in its row's context.
    """
    length = step.forward["inputs"]["input_ids"].shape[1]
    context = [step.past[index] for index in step.how["context"][places[node] // length].tolist()]
    columns = []
    ancestor = node
    while ancestor >= 0:
        columns.append(len(context) + places[ancestor] % length if ancestor in places else context.index(ancestor))
        ancestor = tree.parents[ancestor]
    return step, places[node], columns[::-1]


def scores_of(query: Query, tree: Tree, locate: Locate, locate_unpatched: Locate | None = None) -> Answer:
    """Ask for what a query reads from the logits. Only a divergence needs `locate_unpatched`."""
    path = tree.path(query.prompt)
    return answers.scores_of(
        query,
        lambda index: locate(path[index]),
        lambda candidate: [locate(node) for node in tree.predicting(query.prompt, candidate)],
        (lambda prompt: locate_unpatched(tree.path(prompt)[-1])) if locate_unpatched else None,
    )
