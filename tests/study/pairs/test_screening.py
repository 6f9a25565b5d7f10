"""`map --screen`: its estimates against plain hooks, its patches against the exact map, and a long map's forecast."""

import random

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

from patchstudy import analysis, study
from patchstudy.analysis import figures
from patchstudy.analysis.pairs import verify
from patchstudy.study.measure import forecast
from patchstudy.traces import kernel, logit_kernel
from patchstudy.traces.gradients import screening
from support import Page, fail_on_call, invoke, ok, pairs_study, reference, refused, throw
from support.mechanisms import SUBJECTS, Experiment, Site

ANSWERS = {
    "tokens": {"base_answer": "was", "source_answer": "the"},
    "sets": {"base_answers": "surgeon|zoologist|was", "source_answers": "dentist|had been"},
    "one": {"answer": "zoologist"},
}
STEP = 0.02


def gate(folder, answers="tokens", run="run", **options):
    rows = []
    for number, subjects in enumerate(SUBJECTS):
        for construction, ending in (("short", ""), ("long", " and")):
            base, source = (f"The {{subject:{each}}} paid the {'very ' * number}client{ending}" for each in subjects)
            prompts = {
                "family": f"f{number}{construction}",
                "construction": construction,
                "base": base,
                "source": source,
            }
            rows.append(prompts | ANSWERS[answers])
    pairs_study(table=pd.DataFrame(rows).to_csv(index=False))
    return study.dev_gate(run, model=folder, study="study", **options), rows


def slope(hooked, row, sites, edit, direction, basis=None):
    """The effect's derivative along the edit, by hooks: a central difference."""
    donor, recipient = direction.split("_to_")
    experiment = Experiment(hooked, sites)
    own, theirs = experiment.states(row[recipient]), experiment.states(row[donor])

    def value(share):
        def visit(number, states):
            change = (theirs[number] if edit == "swap" else 0) - own[number]
            return states + share * (change if basis is None else change @ basis @ basis.T)

        return experiment.value(row, recipient, visit)

    return (8 * (value(STEP) - value(-STEP)) - value(2 * STEP) + value(-2 * STEP)) / (12 * STEP)


def hold_to_hooks(found, folder, rows, rng, edit="swap", basis=None):
    """Hold the largest estimate of a drawn pair and direction, and two drawn ones, to hooks."""
    hooked, component = reference.Hooked(folder), found.attrs["patched"]
    name = "estimated_logp_change" if "logp_change" in found else "estimated_log_odds"
    number, direction = rng.choice(found["pair"].values), rng.choice(found["direction"].values)
    estimates = found[name].sel(pair=number, direction=direction).to_series().dropna()
    largest = estimates.abs().idxmax()
    assert abs(estimates[largest]) > 1e-3
    for region, layer, *head in [largest, *rng.sample(list(estimates.index), 2)]:
        layers = range(layer, min(layer + found.attrs.get("window", 1), found.sizes["layer"]))
        sites = [Site(region, each, component, *head) for each in layers]
        expected = slope(hooked, rows[number], sites, edit, direction, basis)
        assert estimates[region, layer, *head] == pytest.approx(expected, abs=2e-4, rel=2e-3), sites


@pytest.mark.parametrize(
    ("name", "answers", "options"),
    [
        ("gpt2", "tokens", {"component": "head", "tokens": True}),
        ("llama", "sets", {"component": "k", "region": ["subject.all", "prompt.all"], "edit": "zero", "window": 2}),
        pytest.param("gemma3_text", "one", {"component": "mlp", "tokens": True}, marks=pytest.mark.slow),
        pytest.param("gpt_neox", "sets", {"component": "q", "direction": "base_to_source"}, marks=pytest.mark.slow),
        pytest.param("llama", "one", {"component": "attention", "window": 3}, marks=pytest.mark.slow),
        pytest.param("gpt2", "sets", {"component": "v", "tokens": True, "engine": "literal"}, marks=pytest.mark.slow),
        pytest.param("bloom", "tokens", {"tokens": True}, marks=pytest.mark.slow),
    ],
)
def test_estimates_are_the_slopes_that_hooks_give(model, name, answers, options):
    options = dict(options)
    run, rows = gate(model(name), answers, engine=options.pop("engine", None))
    found = study.map_sites(run, screen=3, **options)["map"]
    hold_to_hooks(found, model(name), rows, random.Random(name), options.get("edit", "swap"))
    assert found["measured"].sum() == 3
    assert found.attrs.get("gradient_error_float64", found.attrs["gradient_error"]) < 0.02
    assert "audit passed" in ok("audit", run.path)


@pytest.mark.slow
def test_a_subspace_is_screened_within_itself_and_steering_by_its_dose(model):
    run, rows = gate(model("gpt2"))
    width = reference.Hooked(model("gpt2")).model.config.hidden_size
    direction = torch.nn.functional.normalize(torch.randn(1, width, generator=torch.Generator().manual_seed(0)))
    np.save("probe.npy", direction.numpy())
    found = study.map_sites(run, screen=2, subspace="probe.npy")["map"]
    hold_to_hooks(found, model("gpt2"), rows, random.Random(0), basis=direction.T)

    steered = study.map_sites(run, screen=2, edit="steer", dose=[-0.01, 0.02])["map-2"]
    patched = steered["log_odds"].to_series().dropna()
    assert steered["estimated_log_odds"].to_series()[patched.index].values == pytest.approx(patched, rel=0.1, abs=1e-3)
    assert patched.abs().max() > 0.02
    assert "audit passed" in ok("audit", run.path) and "Wrote" in ok("report", run.path)


@pytest.mark.parametrize("options", [{"component": "head", "tokens": True}, {"controls": True}])
@pytest.mark.slow
def test_the_largest_estimates_get_the_exact_maps_values_and_no_other_site_gets_any(model, options):
    run, _ = gate(model("gpt2"))
    exact, found = study.map_sites(run, **options)["map"], study.map_sites(run, screen=4, **options)["map-2"]
    means = found["estimated_log_odds"].mean("direction").groupby("family").mean().mean("family")
    assert set(means.to_series().abs().nlargest(4).index) == set(
        found["measured"].to_series().loc[lambda is_in: is_in].index
    )
    for name in exact.data_vars:
        if "layer" in exact[name].dims and name != "foregone":
            xr.testing.assert_allclose(found[name], exact[name].where(found["measured"]), atol=2e-4, rtol=1e-3)
    xr.testing.assert_allclose(found["margin"], exact["margin"], atol=1e-4)


def test_the_report_plots_estimates_against_patches_and_the_audit_sees_a_changed_one(model):
    run, _ = gate(model("gpt2"))
    printed = " ".join(ok("map", "--run", "run", "--screen", 2).split())
    assert "only the 2 with the largest estimates were patched" in printed
    assert "attention is saturated" in Page(run.path).text
    found = analysis.open_run(run.path)["map"]
    [axis] = figures.estimates_and_patches(found).axes
    effects = found["effect_mean"].sel(estimate="cross", contrast="overall").values[found["measured"].values]
    expected = np.c_[found["estimated_mean"].values[found["measured"].values], effects]
    assert axis.collections[-1].get_offsets().data == pytest.approx(expected)

    assert not verify.patch_map(found)
    assert any("not patched" in each for each in verify.patch_map(found.assign(log_odds=found["log_odds"].fillna(0))))
    doubled = found.assign(estimated_log_odds=2 * found["estimated_log_odds"])
    assert any("estimated_mean" in each for each in verify.patch_map(doubled))


def test_a_wrong_gradient_stops_the_map_and_a_stopped_one_resumes_to_the_same_numbers(model, monkeypatch):
    whole = study.map_sites(gate(model("gpt2"), run="whole")[0], screen=2)["map"]
    run = study.dev_gate("run", model=model("gpt2"), study="study")
    right = logit_kernel.target_scores
    with monkeypatch.context() as patch:
        patch.setattr(logit_kernel, "target_scores", lambda *each: 1.05 * right(*each))
        assert "gradient differs" in refused("map", "--run", "run", "--screen", 2)
    with monkeypatch.context() as patch:
        fail_on_call(patch, kernel, "run_tree", [2], throw(KeyboardInterrupt()))
        assert "Interrupted" in refused("map", "--run", "run", "--screen", 2)
    calls = fail_on_call(monkeypatch, screening, "estimates", [], None)
    xr.testing.assert_equal(study.map_sites(run, screen=2)["map"], whole)
    assert not calls


def test_what_cannot_be_screened_is_refused_by_name(model):
    gate(model("gpt2"))
    assert "does not estimate paths" in refused(
        "map", "--screen", 2, "--component", "head", "--to", "logits", "--run", "run"
    )
    assert "cannot be added" in refused("map", "--screen", 2, "--window", 2, "--run", "run")
    assert "passes no gradients" in refused("map", "--screen", 2, "--remote", "--run", "run")
    with pytest.raises(study.Refusal, match="screen"):
        study.map_sites("run", screen=0)


def test_only_a_long_exact_map_gives_its_time_and_names_the_flag(model, monkeypatch):
    gate(model("gpt2"))
    assert "should take" not in invoke("map", "--run", "run", "--component", "mlp").stderr
    monkeypatch.setattr(forecast, "_QUICK", 0)
    monkeypatch.setattr(forecast, "_seconds_per_token", lambda _: 15)
    printed = " ".join(invoke("map", "--run", "run", "--component", "head", "--region", "end").stderr.split())
    found = analysis.open_run("run")["map-2"]
    blocks = found.sizes["layer"]
    minutes = found["log_odds"].size * (blocks + 1) / (2 * blocks) / 4  # a token each, from its own block up
    assert f"should take about {minutes:.0f} minutes here. --screen 16 would" in printed


@pytest.mark.slow
def test_screening_gpt2s_heads_finds_the_largest_of_the_exact_map():
    run = study.dev_gate("run", study="ioi", direction="source_to_base")
    found = study.map_sites(run, region="end", component="head", screen=16)["map"]
    exact = study.map_sites(run, region="end", component="head")["map-2"]
    effects = exact["effect_mean"].sel(estimate="cross", contrast="overall").to_series()
    assert found["measured"].to_series()[effects.abs().nlargest(8).index].sum() >= 7
    xr.testing.assert_allclose(found["log_odds"], exact["log_odds"].where(found["measured"]), atol=1e-3)


def test_the_check_of_a_gradient_is_as_close_at_any_dose(model):
    run = study.dev_gate("run", model=model(), study=pairs_study())
    errors = []
    for dose in (1, 1000):
        run = study.map_sites(run, region="subject", edit="steer", dose=dose, screen=1)
        errors.append(run[run.current].attrs["gradient_error"])
    assert errors[0] < 0.02 and errors[1] == pytest.approx(errors[0], abs=2e-3)
