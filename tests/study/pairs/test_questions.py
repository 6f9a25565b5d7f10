"""Sites, edits, given edits and outcomes, drawn together and held to plain hooks."""

import random

import numpy as np
import pytest

from patchstudy import study
from patchstudy.traces.models.architectures import ARCHITECTURES
from patchstudy.traces.models.checkpoint import read_checkpoint
from patchstudy.traces.models.source import resolve
from support import EQUAL_PAIRS, places_in, reference, rows, tiny
from support.mechanisms import Site
from support.questions import Edit, Question

EDITS = ["swap", "zero", "mean", "steer", "vector", "noise", "restore", "own"]
OUTCOMES = ["log_odds", "probability", "top1", "kl", "kl_to_donor", "own"]
REGIONS = ["subject", "subject.first", "subject.all", "prompt.all", "end", "-2", "everywhere"]
TWO_ANSWERS = [row | {"split": "train" if number > 1 else "test"} for number, row in enumerate(rows(EQUAL_PAIRS))]
TABLES = {
    "two answers": TWO_ANSWERS,
    "one answer": [
        {key: row[key] for key in ("family", "base", "source", "split")} | {"answer": row["source_answer"]}
        for row in TWO_ANSWERS
    ],
    "facts": [
        {key: row[key] for key in ("family", "base", "split")} | {"answer": row["source_answer"]} for row in TWO_ANSWERS
    ],
}
NAMES = sorted({*ARCHITECTURES, *tiny.CONFIGS, "gemma3"})
QUICK = {"gemma3_text", "gpt2"}


def blend(state, donor):
    """It mixes a span's tokens, so an engine must give it each span whole, and by itself."""
    return state.flip(0) / 2 + (0 if donor is None else donor.mean(0))


def halve(state, donor):
    return state / 2


def spread(logp, pair):
    return logp.std() * len(pair["family"]) / 5 + logp[7] * (pair["recipient"] == "base")


def draw_edit(rng, checkpoint, has_source, can_restore, taken):
    """An edit of one or two sites, in parts of the model that are not `taken`."""
    refused = ([] if has_source else ["swap", "steer"]) + ([] if can_restore else ["restore"])
    name = rng.choice([each for each in EDITS if each not in refused])
    places = [place for layer in range(checkpoint.blocks) for place in places_in(checkpoint, layer)]
    early = [place for place in places if place.layer < 2 and place not in taken]
    chosen = {rng.choice(early), rng.choice([place for place in places if place not in taken])}
    chosen = sorted(chosen, key=lambda place: place.point)[: 1 if name == "vector" else rng.randint(1, 2)]
    taken += chosen
    sites = [Site(rng.choice(REGIONS[: 6 if name == "swap" else 7]), p.layer, p.component, p.head) for p in chosen]
    if name == "vector":
        return Edit(sites, "steer", -0.5, np.random.default_rng(0).normal(size=checkpoint.width(chosen[0])))
    if name == "own":
        return Edit(sites, halve if any(site.region == "everywhere" for site in sites) else blend)
    return Edit(sites, name, 0.5)


def draw_question(seed, checkpoint):
    rng = random.Random(seed)
    table = rng.choice([*TABLES, "two answers"])
    has_source, given, taken = table != "facts", [], []
    for _ in range(rng.randint(0, 2)):
        given.append(draw_edit(rng, checkpoint, has_source, bool(given), taken))
    edit = draw_edit(rng, checkpoint, has_source, bool(given), [])
    outcome = rng.choice([each for each in OUTCOMES if has_source or each != "kl_to_donor"])
    return table, given, edit, spread if outcome == "own" else outcome, rng.random() < 0.8


def seeds_of(name):
    return [f"{name} {number}" for number in range(6 if name in QUICK else 2)]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in NAMES]
)
def test_any_question_has_the_answer_of_plain_hooks(model, name):
    loaded, hooked = study.load_model(model(name)), reference.Hooked(model(name))
    for seed in seeds_of(name):
        table, given, edit, outcome, bos = draw_question(seed, read_checkpoint(resolve(str(model(name)))))
        test = study.Patch(**edit.keys(), given=[study.Patch(**each.keys()) for each in given], outcome=outcome)
        question = Question(hooked, TABLES[table][2:], given, bos)
        recipients = ["base"] if table == "facts" else ["base", "source"]
        scored = TABLES[table][:2]
        effects = [[question.effect(outcome, row, each, edit) for each in recipients] for row in scored]
        columns = ["base_answer", "source_answer"] if table == "two answers" else ["answer"]
        logp = [
            [[question.answer(row, each, [*given, edit], column)[0] for column in columns] for each in recipients]
            for row in scored
        ]
        default = "log_odds" if table == "two answers" else "logp_change"
        variable = default if outcome == "log_odds" else getattr(outcome, "__name__", outcome)
        for engine in ("tree", "literal"):
            found = study.patch(loaded, TABLES[table], test, engine=engine, bos=bos).sel(pair=[0, 1]).isel(kind=0)
            found = found.isel(dose=0, missing_dims="ignore")
            assert found[variable].values == pytest.approx(np.array(effects), abs=1e-4), (seed, engine, test)
            assert found["patched_logp"].values == pytest.approx(np.array(logp), abs=1e-4), (seed, engine, test)


def test_the_draws_reach_every_edit_outcome_region_and_table(model):
    checkpoint = read_checkpoint(resolve(str(model())))
    drawn = [draw_question(seed, checkpoint) for name in NAMES for seed in seeds_of(name)]

    def named(edit):
        return "own" if callable(edit.name) else "vector" if edit.vector is not None else edit.name

    assert {named(edit) for _, _, edit, *_ in drawn} == set(EDITS)
    assert {named(edit) for _, given, *_ in drawn for edit in given} == set(EDITS)
    assert {"own" if callable(outcome) else outcome for *_, outcome, _ in drawn} == set(OUTCOMES)
    assert {site.region for _, _, edit, *_ in drawn for site in edit.sites} == set(REGIONS)
    assert {(table, bos) for table, *_, bos in drawn} == {(table, bos) for table in TABLES for bos in (True, False)}
