"""Pairs that stand the other way round are turned, or refused before they can cancel the rest."""

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchstudy import study
from patchstudy.study.pairs import orientation
from patchstudy.study.pairs.design import BUILT_IN, TABLE
from patchstudy.study.pairs.kind import PAIRS, table_of
from support import append, pairs_study, refused, rows, tiny

VERBS = [("is", "are"), ("was", "were"), ("has", "have"), ("walks", "walk"), ("sings", "sing")]
NOUNS = ["author", "pilot", "farmer", "doctor", "singer", "baker", "poet", "guard"]


def design_of(table):
    return PAIRS.parse(PAIRS.gather() | {TABLE: table_of(table)}, {})


def exchanged(row):
    other = {"base": "source", "source": "base", "base_answer": "source_answer", "source_answer": "base_answer"}
    return {other.get(column, column): cell for column, cell in row.items()}


def pair(noun, verbs):
    return {
        "base": f"The {noun} here",
        "source": f"The {noun}s here",
        "base_answer": verbs[0],
        "source_answer": verbs[1],
    }


@given(st.lists(st.tuples(st.sampled_from(VERBS), st.booleans()), min_size=2, max_size=len(NOUNS)))
def test_pairs_are_all_turned_alike_or_else_doubted_and_base_type_settles_it(drawn):
    table = [pair(noun, verbs) for noun, (verbs, _) in zip(NOUNS, drawn, strict=False)]
    is_plural = [is_exchanged for _, is_exchanged in drawn]
    table = [exchanged(row) if plural else row for row, plural in zip(table, is_plural, strict=True)]
    unlike_the_first = {number for number, plural in enumerate(is_plural) if plural != is_plural[0]}
    design = design_of(table)
    assert bool(orientation.doubt(design)) == (orientation.turned(design) != unlike_the_first)
    typed = design_of([row | {"base_type": plural} for row, plural in zip(table, is_plural, strict=True)])
    assert orientation.turned(typed) == unlike_the_first and not orientation.doubt(typed)


@pytest.mark.parametrize(
    "table",
    [
        # One answer, and a comma in the base of one pair and in the source of the other.
        [
            {"base": "As he ate the deer", "source": "As he ate, the deer", "answer": "ran"},
            {"base": "As she read, the book", "source": "As she read the book", "answer": "fell"},
        ],
        # Known to be counterbalanced, with a pair that nothing ties to the others.
        [
            pair("author", VERBS[0]),
            exchanged(pair("pilot", VERBS[0])),
            {"base": "The men here", "source": "The man here", "base_answer": "were", "source_answer": "was"},
        ],
    ],
)
def test_other_ways_to_be_mixed_are_doubted(table):
    assert orientation.doubt(design_of(table))


@pytest.mark.parametrize("name", ["agreement", "garden-path"])
def test_the_built_in_tables_stand_one_way_round(name):
    design = PAIRS.parse(PAIRS.gather(BUILT_IN[name]), {})
    assert not orientation.doubt(design) and not orientation.turned(design)


@pytest.mark.parametrize(("order", "is_doubted"), [(1, False), (-1, True)])
def test_constructions_that_name_their_types_differently_are_doubted_if_they_would_cancel(order, is_doubted):
    def both_ways(construction, nouns, singular, plural):
        one, other = pair(nouns[0], VERBS[0]), exchanged(pair(nouns[1], VERBS[0]))
        return [
            row | {"construction": construction, "base_type": name} for row, name in ((one, singular), (other, plural))
        ]

    table = [*both_ways("a", NOUNS[:2], "sg", "pl"), *both_ways("b", NOUNS[2:], "singular", "plural")[::order]]
    assert bool(orientation.doubt(design_of(table))) == is_doubted


def test_a_construction_whose_bases_are_all_of_the_second_type_is_turned():
    near = pair("author", VERBS[0]) | {"construction": "near", "base_type": "singular"}
    far = exchanged(pair("pilot", VERBS[1])) | {"construction": "far", "base_type": "plural"}
    assert orientation.turned(design_of([near, far])) == {1}


def test_a_counterbalanced_study_is_refused_before_it_is_frozen_and_with_base_type_steers_as_a_plain_one(tmp_path):
    _, text = tiny.planted(tmp_path / "model")
    plain = [row for row in rows(text)[:16] if row["construction"] == "near"]
    plain[4:] = [row | {"base_answer": "is it", "source_answer": "are it"} for row in plain[4:]]
    mixed = [*plain[:4], *map(exchanged, plain[4:])]
    folder = pairs_study(table=pd.DataFrame(mixed).assign(construction=["short", "long"] * 4).to_csv(index=False))
    append(f"{folder}/study.toml", '[tests.direction]\nsites = ["subject@0"]\nsubspace = "mean"\n')
    assert "base_type" in refused("dev-gate", "--run", "run", "--study", folder, "--model", "model")
    assert not (tmp_path / "run").exists()
    with pytest.raises(study.Refusal, match="base_type"):
        study.patch("model", mixed, "subject@0", edit="steer")
    typed = pd.DataFrame(mixed).assign(base_type=["singular"] * 4 + ["plural"] * 4)
    one, other = (
        study.patch("model", each, "subject@0", edit="steer")["effect_mean"][0, 0, 0] for each in (plain, typed)
    )
    assert other.item() == pytest.approx(one.item(), abs=1e-4) and one > 1
