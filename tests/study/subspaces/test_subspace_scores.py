"""Subspaces against a planted direction, plain hooks, a plain training loop and published figures."""

import csv
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from patchstudy import study
from patchstudy.study.measure.controls import random_basis
from patchstudy.traces import kernel
from patchstudy.traces.backends.local import Local
from patchstudy.traces.engine import Engine
from patchstudy.traces.gradients import das
from patchstudy.traces.job.edits import Edit, Swap
from patchstudy.traces.job.fits import Example, Fit
from patchstudy.traces.job.prompts import Prompt, Span
from patchstudy.traces.job.queries import Query
from patchstudy.traces.job.reads import Candidate
from patchstudy.traces.models.architectures import ARCHITECTURES
from patchstudy.traces.models.checkpoint import read_checkpoint
from patchstudy.traces.models.source import resolve
from support import (
    MINIMAL_PAIRS,
    REHEARSAL,
    V4,
    Page,
    append,
    outside,
    pairs_study,
    places_in,
    reference,
    rows,
    tiny,
    write,
)

ROWS = rows(MINIMAL_PAIRS)
DIRECTIONS = ["source_to_base", "base_to_source"]
SITES = [("subject", 1, "residual", 0), ("other", 2, "attention", 0), ("end", 3, "mlp", 0), ("end", 4, "head", 1)]
NAMES = [reference.site_name(*site) for site in SITES]


def columns(basis, **labels):
    own = basis.isel(fitted_on=0).sel({"answers": "own"} | labels).dropna("unit")
    return torch.tensor(own.values)


@pytest.mark.parametrize("method", ["mean", "das"])
def test_a_planted_direction_is_recovered_and_transfers(method):
    direction, table = tiny.planted("planted")
    run = study.dev_gate(model="planted", pairs=write("pairs.csv", table))
    run = study.confirm(run, site="subject@0", subspace=method, fit_on="Near")
    assert columns(run["subspace"]["basis"], site="subject@0", fold="development")[:, 0].numpy() @ direction > 0.95
    found = run["confirmation"].sel(contrast="far")
    cross, whole, random, selectivity = found["effect_mean"].sel(estimate=["cross", "whole", "random", "selectivity"])
    assert 0.9 * whole < cross < 1.1 * whole and abs(random) < 0.1 * whole and selectivity > 0.8 * whole > 1
    assert found["transfer_mean"].sel(fitted_on="near", stratum="far") == pytest.approx(cross)
    assert found["projection"].mean(["pair", "site"]).values == pytest.approx([-2, 2], abs=0.25)


@pytest.mark.parametrize("method", ["mean", "das"])
def test_a_planted_null_covers_zero(method):
    """Each noun's two forms differ by noise alone, which a fit could learn only for its own families."""
    found = confirmed_on(tiny.planted("planted", size=0, read=False)[1], method).sel(
        contrast="overall", estimate="cross"
    )
    assert found["effect_low"] < 0 < found["effect_high"] and abs(found["log_odds"]).max() > 0.01


@pytest.mark.slow
def test_das_steers_with_a_number_that_the_model_ignores_and_the_report_warns():
    found = confirmed_on(tiny.planted("planted", read=False)[1], "das").sel(contrast="overall")
    whole = found.sel(estimate="whole")
    assert whole["effect_low"] < 0 < whole["effect_high"] < found["effect_low"].sel(estimate="cross")
    assert "more than the whole state" in Page("run").first


def confirmed_on(table, method):
    run = study.dev_gate(
        "run", model="planted", study=pairs_study(table=table.replace("near", "short").replace("far", "long"))
    )
    return study.confirm(run, site="subject@0", subspace=method, fit_on="short")["confirmation"]


@pytest.mark.slow
def test_a_subspace_of_full_rank_is_the_whole_state(model):
    append(pairs_study() + "/study.toml", '[subspace]\nmethod = "DAS"\nsteps = 2\n')
    run = study.dev_gate(model=model(), study="study")
    for site, rank in (("subject@1", 32), ("end@4.1", 8)):
        whole = study.explore(run, site=site, subspace="none").patching["log_odds"].sel(kind="cross")
        found = study.explore(run, site=site, rank=rank).patching
        for own in (*found["log_odds"].sel(kind=["cross", "random"]).transpose("kind", ...), found["whole_log_odds"]):
            assert abs(own - whole).max() < 1e-4 < abs(whole).min()


@pytest.mark.parametrize("engine", ["tree", "literal"])
@pytest.mark.slow
def test_mean_directions_and_their_patches_agree_with_hooks(model, engine):
    """Each family is scored with the other half's direction. One pair stands the other way round."""
    hooked, table = reference.Hooked(model()), [*ROWS[:8], ROWS[1] | {"family": "turned", "base": ROWS[3]["base"]}]
    table[-1] |= {"base_answer": "are", "source_answer": "is"}
    table = [row | {"base_type": "plural" if row["family"] == "turned" else "singular"} for row in table]
    found, signs = study.patch(model(), table, NAMES, subspace="mean", engine=engine), [*[1] * 8, -1]
    zero = [torch.zeros(8 if site[2] == "head" else 32, 1) for site in SITES]
    states = [reference.pair_cell(hooked, row, SITES, zero)["states"] for row in table]
    for number in (0, 3, 8):
        own = found.sel(pair=number)
        others = np.flatnonzero(found["fold"] != own["fold"])
        sums = [sum(signs[n] * (states[n]["source"][at] - states[n]["base"][at]) for n in others) for at in range(4)]
        bases = [(each / each.norm())[:, None] for each in sums]
        cell, whole = (reference.pair_cell(hooked, table[number], SITES, each) for each in (bases, None))
        for direction in DIRECTIONS:
            expected = [reference.log_odds(cell, direction, kind) for kind in own["kind"].values]
            assert own["log_odds"].sel(direction=direction).values == pytest.approx(expected, abs=1e-4)
            assert own["whole_log_odds"].loc[direction] == pytest.approx(reference.log_odds(whole, direction), abs=1e-4)
        centre = torch.stack([states[n][side][0] for n in others for side in ("base", "source")]).mean(0)
        expected = [((states[number][side][0] - centre) @ bases[0]).item() for side in ("base", "source")]
        assert own["projection"].isel(site=0).values == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_das_is_a_plain_training_loop_and_so_is_its_control(model):
    """A batch holds every example here, so their order cannot matter."""
    short = [row | {"split": "train" if n < 2 else "dev"} for n, row in enumerate(ROWS[:6:2] + ROWS[6:7])]
    table = "\n".join(
        [",".join(short[0]), *(",".join(row.values()) for row in short), ",".join([*ROWS[1].values(), "dev"])]
    )
    table = table.replace("guard,long", "other,long")
    append(
        pairs_study(table=table) + "/study.toml", '[subspace]\nmethod = "das"\nsteps = 10\nrank = 2\nfit_on = "short"\n'
    )
    run, hooked = study.explore(study.dev_gate(model=model(), study="study"), site=NAMES[0]), reference.Hooked(model())
    fit = run["subspace"]
    words = [hooked.tokenizer.decode([token]).strip() for token in fit["arbitrary_token"].values]
    for answers, given in (("own", {}), ("arbitrary", dict(zip(("base_answer", "source_answer"), words, strict=True)))):
        weights = torch.linalg.qr(reference.normal(f"das:0:{NAMES[0]}", (32, 2))).Q.requires_grad_()
        adam, losses = torch.optim.Adam([weights], 5e-3), []
        schedule = transformers.get_linear_schedule_with_warmup(adam, 1, 10)
        for _ in range(10):
            cells = [
                reference.pair_cell(hooked, row | given, SITES[:1], [torch.linalg.qr(weights).Q]) for row in short[:2]
            ]
            loss = -sum(cell[DIRECTIONS[0], "cross"][1] + cell[DIRECTIONS[1], "cross"][0] for cell in cells) / 4
            adam.zero_grad()
            loss.backward()
            adam.step()
            schedule.step()
            losses.append(loss.item())
        ours = columns(fit["basis"], site=NAMES[0], fold="train", answers=answers)
        theirs = torch.linalg.qr(weights.detach()).Q
        assert fit["loss"].sel(answers=answers).values.ravel() == pytest.approx(losses, abs=1e-4)
        assert (ours @ ours.T - theirs @ theirs.T).abs().max() < 1e-4 and losses[0] - losses[-1] > 0.01
        cell = reference.pair_cell(hooked, short[2] | given, SITES[:1], [theirs])
        scored = run.patching["arbitrary_log_odds"] if given else run.patching["log_odds"].sel(kind="cross")
        assert scored.sel(pair=2).values == pytest.approx([reference.log_odds(cell, d) for d in DIRECTIONS], abs=1e-3)


@pytest.mark.parametrize(
    "name", tiny.each_architecture([*sorted({*ARCHITECTURES, "gemma3", "opt:350m"}), "bloom", "llama, literally"])
)
def test_the_gradient_at_each_component_of_each_architecture_is_that_of_plain_hooks(model, name, monkeypatch):
    """Alone and together, with answers of one token and of two, in several training batches."""
    monkeypatch.setattr(das, "BATCH_COST", 700)
    monkeypatch.setenv("PATCHSTUDY_PRODUCTS", "onednn")  # the other tests of DAS take the plain ones
    folder = model(name.split(",")[0])
    checkpoint, hooked = read_checkpoint(resolve(str(folder))), reference.Hooked(folder)
    one, other = Prompt.of((2, 20, 30, 40, 50, 60, 70, 80, 90, 91)), Prompt.of((2, 21, 32, 42, 52, 62))
    early, late = (Span(one, (2,)), Span(other, (3,))), (Span(one, (9,)), Span(other, (5,)))
    last = checkpoint.blocks - 1
    alone = [[(place, spans)] for at, spans in ((0, early), (last, late)) for place in places_in(checkpoint, at)]

    def fit(group):
        places, spans = zip(*group, strict=True)
        sides = [tuple(each[side] for each in spans) for side in (0, 1)]
        starts = tuple(random_basis(0, checkpoint.width(place), 2) for place in places)
        return Fit(places, starts, ((Example(*sides, (5, 6)), Example(*sides[::-1], (7,))),))

    fits = [*map(fit, [*alone, alone[0] + alone[-1]])]
    method = "tree" if checkpoint.runs_as_tree and "," not in name else "literal"
    training = das.Training(Engine(checkpoint, Local.load(checkpoint, "cpu")), method, fits, 5e-3, None)
    list(training.steps())
    for number, trained in enumerate(fits):
        weights, loss = [torch.tensor(start.columns, requires_grad=True) for start in trained.starts], 0
        for example in trained.batches[0]:
            edits = tuple(
                Edit(replace(place, at=span.at), Swap(donor), SimpleNamespace(columns=torch.linalg.qr(each).Q))
                for place, span, donor, each in zip(
                    trained.places, example.recipient, example.donor, weights, strict=True
                )
            )
            query = Query(example.recipient[0].prompt, (Candidate("answer", example.answer),), edits)
            loss -= reference.answer(hooked, query, lambda score: score)["logp"]["answer"] / 2
        assert training.loss[number, 0] == pytest.approx(loss.item(), abs=1e-4)
        for index, expected in enumerate(torch.autograd.grad(loss, weights), training.firsts[number]):
            assert (training.weights.grad[index, : len(expected)] - expected).norm() < 1e-3 * expected.norm()


def test_the_cross_check_stops_training_whose_passes_are_wrong(model, monkeypatch):
    lesson = kernel.run_training_batch

    def unpatched(*arguments):
        return lesson(*arguments[:-1], {number: 0.5 * basis for number, basis in arguments[-1].items()})

    monkeypatch.setattr(kernel, "run_training_batch", unpatched)
    with pytest.raises(study.Refusal, match="engines differ"):
        study.patch(model(), ROWS, "subject@1", subspace="das", rank=8)


@pytest.mark.slow
def test_a_maps_cell_is_the_exploration_at_that_site(model):
    append(pairs_study() + "/study.toml", '[subspace]\nmethod = "das"\nsteps = 3\n')
    run = study.dev_gate(model=model(), study="study")
    for method, component, site, at in (
        ("das", "mlp", "subject@2.mlp", {}),
        ("mean", "head", "subject@2.3", {"head": 3}),
    ):
        run = study.map_sites(run, region="subject", component=component, subspace=method)
        cell, alone = (
            run[run.current].sel(region="subject", layer=2, **at),
            study.explore(run, site=site, subspace=method),
        )
        names = ["cross", "random", "whole", "arbitrary", "selectivity"]
        difference = cell["effect_mean"].sel(estimate=names) - alone.patching["effect_mean"].sel(estimate=names)
        assert abs(difference).max() < 1e-4 < abs(cell["effect_mean"]).sel(contrast="overall").min()


@pytest.mark.slow
def test_v4s_contrasts_for_the_clean_minus_gap_direction_agree_with_hooks(passed):
    whole = study.explore(passed).patching
    found, hooked = study.explore(passed, subspace="mean", fit_on="passive").patching, reference.Hooked(REHEARSAL)
    families = {row["event"]: row for row in rows((V4 / "families.csv").read_text())}

    def cell(family, construction, reversal, along):
        template = reference.v4_template(found.attrs["demonstrations"], construction, "agent")
        return reference.v4_cell(hooked, families[family], template, reversal, along=along)

    own, zero = found.isel(family=0), torch.zeros(hooked.model.config.hidden_size)
    others = found["family"].values[found["fold"] != own["fold"]]
    states = [cell(family, "passive", reversal, zero)["states"] for family in others for reversal in (0, 1)]
    total = sum(each["clean"] - each["gap"] for each in states)
    expected = cell(own["family"].item(), "active", 1, total / total.norm())
    del expected["states"]
    assert reference.distance(own.sel(construction="active", question="agent", reversal=1), expected) < 1e-4
    difference = found["effect_mean"].sel(estimate="whole") - whole["effect_mean"].sel(estimate="cross")
    assert len(others) == 3 and len(difference) == 5 and abs(difference).max() < 1e-4
    assert found.attrs["evidence"] == "exploratory" and "audit passed" in str(study.audit(passed))
    for stage, method, cause in (
        (study.confirm, "mean", "patches the whole state"),
        (study.explore, "das", "same answer"),
    ):
        with pytest.raises(study.Refusal, match=cause):
            stage(passed, subspace=method)


@pytest.mark.slow
def test_causalgyms_sample_gives_its_figures_on_pythia():
    folder, name = outside("causalgym"), "EleutherAI/pythia-70m"
    try:
        transformers.utils.cached_file(name, "model.safetensors", local_files_only=True)
    except OSError:
        pytest.skip(f"{name} has not been downloaded")
    run, regions, means = study.dev_gate(model=name, pairs=folder), [f"span{number}" for number in range(1, 5)], {}
    for method in ("mean", "das"):
        run = study.map_sites(run, region=regions, subspace=method)
        means[method] = run[run.current]["effect_mean"].sel(contrast="overall", estimate="cross")
    with (folder / "right.csv").open() as file:
        published = [row for row in csv.DictReader(file) if row["method"] == "mean"]
    ours = [means["mean"].sel(region=f"span{row['pos']}", layer=int(row["layer"])).item() for row in published]
    assert len(ours) == 24 and ours == pytest.approx([float(row["log_odds"]) for row in published], abs=1e-2)
    assert means["das"].max("region").mean() >= 5.82
