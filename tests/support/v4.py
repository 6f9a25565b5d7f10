"""A small V4 exploration, and its distance from plain hooks."""

import itertools

from patchstudy import study
from support import FAMILIES, ok, reference, rows, small_study, write

LEAD = "Sentence: The queen thanked the knight.\nQuestion: Who was thanked?\nAnswer: the knight."
CELLS = [
    ("active", "agent", 0),
    ("passive", "patient", 1),
    ("object_relative", "patient", 0),
    ("passive_relative", "agent", 1),
]


def explore(folder, *flags, run="run"):
    materials = "--families", write("families.csv", FAMILIES), "--demonstrations", write("lead.txt", LEAD)
    ok("dev-gate", "--run", run, "--model", folder, *materials, *flags)
    return study.explore(run)["exploration"]


def distance(folder, result, layer=None):
    hooked, families = reference.Hooked(folder), {row["event"]: row for row in rows(FAMILIES)}
    errors = []
    for event, (construction, question, reversal) in zip(itertools.cycle(result["family"].values), CELLS, strict=False):
        if construction in result["construction"]:
            cell = result.sel(family=event, construction=construction, question=question, reversal=reversal)
            template = reference.v4_template(LEAD, construction, question)
            errors.append(
                reference.distance(cell, reference.v4_cell(hooked, families[event], template, reversal, layer))
            )
    return max(errors)


def one_construction():
    """A quarter of V4, since the literal engine is slow."""
    return "--study", small_study("study", "passive_relative")
