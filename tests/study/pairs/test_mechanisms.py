"""Spans, edits, subspaces and outcomes, alone and together, against plain hooks."""

import itertools
import random

import numpy as np
import pandas as pd
import pytest
import torch

from patchstudy import study
from patchstudy.traces.models.architectures import ARCHITECTURES
from support import ok, pairs_study, places_in, reference, tiny
from support.mechanisms import SUBJECTS, Experiment, Site

ANSWERS = {
    "two": {"base_answer": "surgeon", "source_answer": "night dentist"},
    "sets": {"base_answers": "surgeon|zoologist|was", "source_answers": "dentist|had been"},
    "one": {"answer": "zoologist"},
}
REGIONS = ["subject", "subject.first", "subject.all", "prompt.all", "end", "-2"]
QUICK = ["gpt2", "llama"]


def table(outcome="two", has_source=True):
    rows = []
    for number, subjects in enumerate(SUBJECTS):
        base, source = (f"The {{subject:{subject}}} paid the {'very ' * number}client" for subject in subjects)
        prompts = {"base": base, "source": source} if has_source else {"base": base}
        rows.append({"family": f"f{number}"} | prompts | ANSWERS[outcome])
    return rows


def outcome_of(result):
    return "logp_change" if "logp_change" in result else "log_odds"


def bases_for(result, experiment, fitting, fold, directions):
    """The user's rows made orthonormal, or the mean difference by hooks, or else what DAS trained."""
    numbers = range(len(experiment.sites))
    match result.attrs.get("subspace"):
        case "file":
            return [torch.linalg.svd(torch.tensor(directions).T, full_matrices=False).U for _ in numbers]
        case "mean":
            return [torch.nn.functional.normalize(experiment.difference(fitting, n), dim=0)[:, None] for n in numbers]
        case "das":
            trained = result["basis"].sel(fit_fold=fold, answers="own").isel(fitted_on=0)
            return [torch.tensor(trained.sel(site=str(site)).dropna("unit").values) for site in experiment.sites]
    return None


def by_hooks(result, experiment, rows, directions=None, pairs=(0, -1)):
    """The effects of some of a result's patches by hooks, under what selects each from `effects_of`."""
    expected = {}
    for number in result["pair"].values[list(pairs)]:
        fold = result["fold"].sel(pair=number).item() if "fold" in result else None
        fitting = [row for row in rows if fold and result["fitted"].sel(fit_fold=fold, fit_family=row["family"])]
        assert rows[number] not in fitting and (fitting or not fold)
        bases = bases_for(result, experiment, fitting, fold, directions)
        kinds = ["cross", "random", *(["whole", "placebo"] if bases else [])]
        doses = result["dose"].values if "dose" in result.dims else [1]
        for direction, dose, kind in itertools.product(result["direction"].values, doses, kinds):
            effect = experiment.effect(rows[number], direction, kind, fitting, float(dose), bases)
            expected[number, direction, dose, kind] = effect
    return expected


def distance(result, expected):
    name, errors = outcome_of(result), []
    for (number, direction, dose, kind), effect in expected.items():
        found = (
            result[f"{kind}_{name}"]
            if kind in ("whole", "placebo")
            else result[name].isel(kind=0 if kind == "cross" else 2)
        )
        found = found.sel(pair=number, direction=direction)
        errors.append((found.sel(dose=dose) if "dose" in found.dims else found).item() - effect)
    return np.abs(errors).max()


def drawn(rng, checkpoint):
    """A table, sites, the options of `study.patch`, and any directions of the user's. All have a meaning together."""
    edit, outcome = rng.choice(["swap", "zero", "mean", "steer"]), rng.choice(list(ANSWERS))
    has_source = edit in ("swap", "steer") or outcome == "one" or rng.random() < 0.6
    subspace = rng.choice([None, "file", *(["mean"] if has_source and edit != "steer" else [])])
    layer = rng.randrange(checkpoint.last_mixing_block) if rng.random() < 0.7 else 0
    place, region = rng.choice(places_in(checkpoint, layer)), rng.choice(REGIONS)
    if layer == 0 and place.component in ("embedding", "q", "k", "v"):  # only where the tokens differ is there a mean
        region = rng.choice(["subject", "subject.all", "prompt.all"])
    elif region == "subject.first" and (subspace == "mean" or edit in ("swap", "steer")):
        region = "subject.all"
    sites = [Site(region, place.layer, place.component, place.head)]
    written = str(sites[0])
    above = [
        each
        for each in places_in(checkpoint, layer + 1)
        if (each.component, each.head) == (place.component, place.head)
    ]
    if above and checkpoint.width(above[0]) == checkpoint.width(place) and rng.random() < 0.4:
        sites.append(Site(region, layer + 1, place.component, place.head))
        written = written.replace(f"@{layer}", f"@{layer}-{layer + 1}")
    options = {"edit": edit, "subspace": subspace, "dose": [-0.5, 2] if edit == "steer" else None}
    if has_source:
        options["direction"] = rng.choice([None, "source_to_base", "base_to_source"])
    directions = None
    if subspace == "file":
        directions = np.random.default_rng(0).normal(size=(2, checkpoint.width(place))).astype(np.float32)
        np.save("probe.npy", directions)
        options["subspace"] = "probe.npy"
    return table(outcome, has_source), sites, written, options, directions


def hold_to_hooks(folder, seeds):
    loaded, hooked = study.load_model(folder), reference.Hooked(folder)
    reached = set()
    for seed in seeds:
        rows, sites, written, options, directions = drawn(random.Random(seed), loaded.checkpoint)
        tree, literal = (study.patch(loaded, rows, written, engine=engine, **options) for engine in ("tree", "literal"))
        expected = by_hooks(tree, Experiment(hooked, sites, options["edit"]), rows, directions)
        assert max(distance(tree, expected), distance(literal, expected)) < 1e-4, (seed, written, options)
        assert (tree.attrs["engine"], literal.attrs["engine"]) == ("tree", "literal")
        assert np.abs(list(expected.values())).max() > 2e-4, (seed, written, options)
        reached |= {options["edit"], options["subspace"], outcome_of(tree), sites[0].component, len(sites)}
    return reached


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in sorted({*ARCHITECTURES, *tiny.CONFIGS, "gemma3"})
    ],
)
def test_drawn_interventions_agree_with_hooks_on_each_architecture(model, name):
    hold_to_hooks(model(name), [f"{name} {draw}" for draw in range(2 if name in QUICK else 1)])


@pytest.mark.slow
def test_many_drawn_interventions_agree_with_hooks(model):
    reached = hold_to_hooks(model("gemma3_text"), range(24))
    components = {"embedding", "q", "k", "v", "head", "attention", "mlp", "residual"}
    edits = {"swap", "zero", "mean", "steer"}
    assert reached == {*edits, *components, None, "mean", "probe.npy", "log_odds", "logp_change", 1, 2}


@pytest.mark.slow
def test_an_ablation_within_a_das_subspace_of_a_span_agrees_with_hooks(model):
    rows, sites = table(), [Site("subject.all", 1, "v", 1)]
    result = study.patch(model(), rows, str(sites[0]), edit="mean", subspace="das", rank=2, direction="source_to_base")
    assert distance(result, by_hooks(result, Experiment(reference.Hooked(model()), sites, "mean"), rows)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_chosen_interventions_agree_with_hooks_on_real_models(name):
    loaded, hooked = study.load_model(name), reference.Hooked(name)
    nouns = [("key", "keys"), ("door", "doors"), ("car", "cars"), ("book", "books")]
    prompts = [
        {
            "family": one,
            "base": f"The {{subject:old {one}}} near the house",
            "source": f"The {{subject:old {many}}} near the house",
        }
        for one, many in nouns
    ]
    sets = {"base_answers": "is|was|has been", "source_answers": "are|were"}
    for answers, sites, options in [
        (sets, [Site("subject.all", 3, "v", 1), Site("end", 8, "q", 2)], {"edit": "swap"}),
        ({"answer": "are"}, [Site("prompt.all", 2, "mlp")], {"edit": "mean", "direction": "base_to_source"}),
        (sets, [Site("subject", 0, "embedding")], {"edit": "steer", "dose": 2, "direction": "source_to_base"}),
        ({"answer": "are"}, [Site("subject.all", 4)], {"edit": "zero", "subspace": "mean"}),
    ]:
        rows = [row | answers for row in prompts]
        result = study.patch(loaded, rows, [*map(str, sites)], **options)
        expected = by_hooks(result, Experiment(hooked, sites, options["edit"]), rows, pairs=[0])
        assert distance(result, expected) < 2e-3 < np.abs(list(expected.values())).max(), options


def test_all_of_the_embeddings_give_the_donors_scores(model):
    result = study.patch(model("gpt2"), table("sets"), "prompt.all@embedding")
    patched = result["patched_logp"].sel(kind="cross", direction=["source_to_base", "base_to_source"])
    assert patched.values == pytest.approx(result["baseline_logp"].sel(condition=["source", "base"]).values, abs=1e-4)
    assert "simply gives the donor's answer" in result.attrs["deviations"]


def test_a_dose_of_0_changes_nothing(model):
    effects = study.patch(model(), table(), "subject.all@1", edit="steer", dose=[1, 0])["log_odds"]
    assert effects["kind"].values.tolist() == ["steer", "identity", "random"]
    assert not effects.sel(dose=0).any() and effects.sel(dose=1, kind="steer").all()


def test_a_set_of_one_answer_is_that_answer(model):
    as_sets = [
        {key.replace("answer", "answers"): [cell] if "answer" in key else cell for key, cell in row.items()}
        for row in table()
    ]
    one, other = (study.patch(model(), rows, "subject@1")["log_odds"] for rows in (table(), as_sets))
    assert one.equals(other)


def test_steering_follows_each_pair_the_right_way_round(model):
    rows = table()
    first = rows[1]
    turned = {"base": first["source"], "source": first["base"]}
    turned |= {"base_answer": first["source_answer"], "source_answer": first["base_answer"]}
    plain, mixed = (
        study.patch(model(), each, "subject@1", edit="steer")["log_odds"].sel(kind="steer", dose=1).values
        for each in (rows, [rows[0], first | turned, *rows[2:]])
    )
    mixed[1] = mixed[1, ::-1].copy()
    assert mixed == pytest.approx(plain, abs=1e-4)


@pytest.fixture
def gated(model):
    rows = [
        row
        | {
            "family": f"{row['family']}{copy}",
            "construction": name,
            "base": row["base"] + copy,
            "source": row["source"] + copy,
        }
        for row in table()
        for name, copy in (("short", ""), ("long", " and"))
    ]
    folder = pairs_study(table=pd.DataFrame(rows).to_csv(index=False))
    return study.dev_gate("run", model=model(), study=folder), rows


def test_a_map_of_tokens_agrees_with_hooks_and_computes_nothing_before_the_prompts_differ(gated, model):
    run, rows = gated
    found, hooked = study.map_sites(run, tokens=True)["map"], reference.Hooked(model())
    number = found["pair"].values[0]
    tokens = Experiment(hooked, []).encode(rows[number]["base"])[1:]
    pair = found.sel(pair=number, direction="base_to_source", layer=2).dropna("region", subset=["log_odds"])
    assert pair["region"].values.tolist() == [str(index) for index in range(-len(tokens), 0)]
    assert pair["site_token"].sel(condition="base").values.tolist() == [
        hooked.tokenizer.decode([token]) for token in tokens
    ]
    expected = [
        Experiment(hooked, [Site(region, 2)]).effect(rows[number], "base_to_source") for region in pair["region"].values
    ]
    assert pair["log_odds"].values == pytest.approx(expected, abs=1e-4)
    assert pair["log_odds"][0] == 0 and found["foregone"].isel(region=0, layer=0) == "idle"
    assert "audit passed" in ok("audit", run.path)


def test_a_map_by_window_patches_as_many_blocks_as_there_are(gated, model):
    run, rows = gated
    found = study.map_sites(
        run, region="subject.all", component="k", window=3, edit="zero", direction="source_to_base"
    )["map"]
    assert found["region"].values.tolist() == ["subject.all"] and found.sizes["head"] == 2
    assert (found["foregone"] == "open").all()  # the last block's keys are read
    number, hooked = found["pair"].values[0], reference.Hooked(model())
    for layers in (range(1, 4), range(6, 8)):
        experiment = Experiment(hooked, [Site("subject.all", layer, "k", 1) for layer in layers], "zero")
        effect = found["log_odds"].sel(pair=number, layer=layers[0], head=1).item()
        assert effect == pytest.approx(experiment.effect(rows[number], "source_to_base"), abs=1e-4)
    assert "audit passed" in ok("audit", run.path)
