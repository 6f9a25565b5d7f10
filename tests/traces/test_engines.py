"""Both engines against plain hooks, through the command line."""

from dataclasses import fields, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchstudy.study.measure import controls
from patchstudy.study.v4 import prompts, schema
from patchstudy.traces import crosscheck, kernel, tap_kernel
from patchstudy.traces.engine import Engine
from patchstudy.traces.job.edits import Edit, Swap
from patchstudy.traces.job.prompts import Prompt, Span
from patchstudy.traces.job.queries import Query
from patchstudy.traces.job.scores import Score
from patchstudy.traces.job.sites import Site
from patchstudy.traces.models.architectures import ARCHITECTURES
from support import events, fail_on_call, ok, refused, set_site, tiny
from support.v4 import distance, explore, one_construction

# One of each kind of mask and block. `test_traces.py` holds every architecture's components to hooks, more quickly.
QUICK = {"falcon", "gemma3", "gemma4_text", "gpt2", "gpt_neo", "gpt_oss", "llama", "llama4_text", "mixtral", "opt"}
EVERY = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
    for name in sorted({*ARCHITECTURES, *tiny.CONFIGS, "gemma3"})
]


@pytest.mark.parametrize("name", EVERY)
def test_tree_agrees_with_hooks(model, monkeypatch, name):
    monkeypatch.setattr(kernel, "TRIM_FROM", 0)
    flags = one_construction()
    set_site("study", 1)  # early, so that the patch matters in every architecture
    result = explore(model(name), *flags)
    assert "rounding" not in result.attrs
    assert result.attrs["engine"] == "tree"
    assert distance(model(name), result, 1) < 1e-4
    assert abs(result["patched_logp"] - result["patched_logp"].sel(kind="identity")).max() > 0.01
    assert (result["candidate_token"] >= 0).sum("token").max() > 4


def test_all_of_v4_on_the_tree_agrees_with_hooks(model):
    assert distance(model("gemma3_text"), explore(model("gemma3_text"))) < 1e-4


@pytest.mark.parametrize("name", ["gemma3_text", "gemma3", "llama", "gpt2"])
def test_literal_agrees_with_hooks(model, name):
    result = explore(model(name), "--engine", "literal", *one_construction())
    assert result.attrs["engine"] == "literal"
    assert result.attrs["causal_prefix_error"] <= 1e-5
    assert distance(model(name), result) < 1e-4


def test_an_alibi_model_runs_literally_and_says_so(model):
    result = explore(model("bloom"), *one_construction())
    assert "ran literally" in ok("explore", "--run", "run")
    assert "no position ids" in result.attrs["deviations"]
    assert distance(model("bloom"), result) < 1e-4


def wrong_layer(patch):
    patch.setattr(schema.Site, "block", lambda site, blocks: round(17 / 25 * (blocks - 1)) - 1)


def wrong_site(patch):
    site = prompts.Pair.site
    patch.setattr(prompts.Pair, "site", lambda *args: replace(site(*args), at=(site(*args).at[0] - 1,)))


def closed_gap(patch):
    without = Prompt.without
    patch.setattr(Prompt, "without", lambda *args: Prompt.of(without(*args).tokens))
    patch.setattr(prompts.Pair, "site", lambda p, c, region: Span(p.prompts[c], (p.sites[region] - (c == "gap"),)))


def wrong_seed(patch):
    seed = controls.random_seed
    patch.setattr(controls, "random_seed", lambda *args: int.from_bytes(seed(*args).to_bytes(8, "big"), "little"))


@pytest.mark.parametrize("fault", [wrong_layer, wrong_site, closed_gap, wrong_seed])
def test_the_reference_catches_a_fault_planted_in_the_product(model, monkeypatch, fault):
    fault(monkeypatch)
    assert distance(model("gemma3_text"), explore(model("gemma3_text"), *one_construction())) > 1e-3


def test_the_cross_check_stops_a_tree_that_ignores_the_sliding_window(model, monkeypatch):
    from patchstudy.traces.plans import tree

    plan = tree.plan
    monkeypatch.setattr(tree, "plan", lambda job, width, windows, *_: plan(job, width, dict.fromkeys(windows)))
    assert "engines differ" in refused("dev-gate", "--run", "run", "--model", model("gemma3_text"))
    assert "no development result" in refused("power", "run", "--accuracy", 0.9)


def test_a_maps_cross_check_has_a_patch_that_moves_and_comes_before_any_saving(small_failed, monkeypatch):
    failed = small_failed
    calls = fail_on_call(monkeypatch, Engine, "score", [], None)
    write = tap_kernel._patch
    monkeypatch.setattr(
        tap_kernel,
        "_patch",
        lambda hidden, *rest: write(hidden, *rest) if calls[-1][-1] == "literal" else (hidden, write(hidden, *rest)[1]),
    )
    saved = len(events(failed, "saved"))
    assert "engines differ" in refused("map", "--run", failed, "--region", "first")
    assert [method for *_, method in calls[:2]] == ["tree", "literal"] and len(events(failed, "saved")) == saved


@given(st.integers(0, 1000))
def test_the_cross_check_draws_only_patches_that_move_below_the_last_block(seed):
    recipient, donor = (Prompt.of((1, token, 3)) for token in (5, 6))
    answers = {Query(recipient): Score({"a": [0.0]})}
    for layer, logp in enumerate([0.0, -1.0, 1e-5, -1.0]):
        edit = Edit(Site(layer, (1,)), Swap(Span(donor, (1,))))
        answers[Query(recipient, edits=(edit,))] = Score({"a": [logp]})
    sample, moved = crosscheck.sample(answers, 4, seed)
    assert moved and sample.queries[-1].edits[0].site.layer == 1


def test_each_field_of_a_score_says_how_it_is_compared():
    assert set(crosscheck.COMPARISONS) == {field.name for field in fields(Score)}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda score: replace(score, summary=replace(score.summary, kl=score.summary.kl + 0.01)),
        lambda score: replace(score, norms=[1.01 * norm for norm in score.norms]),
        lambda score: replace(score, states={site: 1.01 * state for site, state in score.states.items()}),
    ],
    ids=["kl", "norms", "states"],
)
@pytest.mark.slow
def test_the_cross_check_covers_every_quantity(geographer, monkeypatch, spoil):
    score = Engine.score

    def spoiled(engine, jobs, method, float64=False):
        return [[*map(spoil, each)] if method == "tree" else each for each in score(engine, jobs, method, float64)]

    monkeypatch.setattr(Engine, "score", spoiled)
    assert "engines differ" in refused("address", "--model", geographer)


@pytest.mark.parametrize(
    "flags", [("--batch-size", 1), ("--device-map", "auto", "--max-memory", "cpu=250KB")], ids=["batch", "disk"]
)
@pytest.mark.slow
def test_placement_and_batching_change_no_number(model, flags):
    small = one_construction()
    plain, other = explore(model(), *small), explore(model(), *small, *flags, run="other")
    assert abs(plain["patched_logp"] - other["patched_logp"]).max() < 1e-4
    assert ("over cpu, disk" in other.attrs["deviations"]) == ("--device-map" in flags)
