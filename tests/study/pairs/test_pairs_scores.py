"""The numbers of a study of minimal pairs, against plain hooks, plain loops and published figures."""

import csv
import itertools

import numpy as np
import pytest
import transformers
import xarray as xr

from patchstudy import analysis, study
from patchstudy.analysis.stats import intervals
from patchstudy.traces import logit_kernel
from support import MINIMAL_PAIRS, load, ok, outside, pairs_study, reference, refused, rows, tiny, write

ROWS = rows(MINIMAL_PAIRS)
DIRECTIONS = ["source_to_base", "base_to_source"]
ALONE = [("subject", 1, "residual", 0), ("other", 2, "attention", 0), ("end", 3, "mlp", 0), ("end", 4, "head", 1)]


def patch(model, table, sites, **options):
    return study.patch(model, table, [reference.site_name(*site) for site in sites[::-1]], **options)


@pytest.mark.parametrize(("name", "engine"), [("llama", "tree"), ("gpt_neox", "tree"), ("gpt2", "literal")])
@pytest.mark.slow
def test_each_component_alone_and_all_together_agree_with_hooks(model, name, engine):
    hooked, loaded = reference.Hooked(model(name)), study.load_model(model(name))
    for sites in [*([site] for site in ALONE), ALONE]:
        result = patch(loaded, ROWS[:2], sites, engine=engine)
        assert reference.pair_distance(result, hooked, ROWS, sites) < 1e-4
        assert abs(result["log_odds"].sel(kind="cross")).max() > 1e-3
    lengths = result["site_position"].isel(site=-1).diff("condition").values.ravel()
    assert lengths[0] == 0 and lengths[1] != 0
    assert result.attrs["evidence"] == "exploratory" and result.attrs["engine"] == engine


def test_all_of_a_blocks_heads_are_its_attention(model):
    heads = study.patch(model(), ROWS, [f"subject@2.{head}" for head in range(4)])["log_odds"].sel(kind="cross")
    whole = study.patch(model(), ROWS, "subject@2.attention")["log_odds"].sel(kind="cross")
    assert abs(heads - whole).max() < 1e-4 < abs(whole).min()


def test_the_last_blocks_output_at_the_end_recovers_the_whole_prompt(model):
    short = [row for row in ROWS if row["construction"] == "short"]
    swapped = [row | {"base": row["source"], "source": row["base"]} for row in short]
    result = study.patch(model(), short, "end@7")
    right = [
        a if margin > 0 else b for a, b, margin in zip(short, swapped, result["margin"].sum("condition"), strict=True)
    ]
    found = study.patch(model(), right, "end@7").sel(estimate="cross", contrast="overall")
    for name in ("share_recovered", "share_recovered_low", "share_recovered_high"):
        assert found[name] == pytest.approx(1, abs=1e-4)
    assert found["interchange_accuracy"] == pytest.approx((found["margin"] > 0).mean().item(), abs=0.13)


@pytest.mark.parametrize("component", ["residual", "attention", "mlp", "head"])
def test_a_map_agrees_with_hooks(model, component):
    run = study.dev_gate(model=model(), study=pairs_study())
    run = study.map_sites(run, component=component, region=["Subject", "end"], controls=component == "mlp")
    found, hooked = run["map"], reference.Hooked(model())
    assert found["log_odds"].dims == ("pair", "direction", "region", "layer", "head")[: 4 + (component == "head")]
    assert set(found["construction"].values) == {"short", "long"}
    places = itertools.cycle([("subject", 0, 0), ("end", 7, 3), ("subject", 5, 2), ("end", 3, 1)])
    for number, (region, layer, head) in zip(found["pair"].values, places, strict=False):
        cell = reference.pair_cell(hooked, ROWS[number], [(region, layer, component, head)])
        mapped = found.sel(pair=number, region=region, layer=layer)
        if component == "head":
            mapped = mapped.sel(head=head)
        assert mapped["log_odds"].values == pytest.approx([reference.log_odds(cell, d) for d in DIRECTIONS], abs=1e-4)
        if component == "mlp":
            expected = [reference.log_odds(cell, d, "random") for d in DIRECTIONS]
            assert mapped["control_log_odds"].sel(kind="random").values == pytest.approx(expected, abs=1e-4)


def test_the_cross_check_stops_a_map_whose_two_rows_of_the_head_are_wrong(model, monkeypatch):
    short = "".join(line for line in MINIMAL_PAIRS.splitlines(keepends=True) if ",long," not in line)
    ok("dev-gate", "--pairs", write("pairs.csv", short), "--model", model())
    some = logit_kernel.some_logits
    monkeypatch.setattr(logit_kernel, "some_logits", lambda *args: 1.01 * some(*args))
    assert "engines differ" in refused("map", "--component", "head")


def test_a_confirmation_agrees_with_hooks_and_its_estimates_with_plain_loops(paired, model):
    found = load(paired, "confirmation")
    sites = [("subject", 2, "residual", 0), ("end", 4, "head", 1)]
    assert reference.pair_distance(found, reference.Hooked(model()), ROWS, sites) < 1e-4
    table = analysis.tidy(found, "log_odds").query("kind == 'cross'")
    by_construction = table.pivot_table("log_odds", "family", "construction")
    expected = {
        "overall": table.groupby("family")["log_odds"].mean(),
        "long": by_construction["long"].dropna(),
        "difference": (by_construction["short"] - by_construction["long"]).dropna(),
    }
    assert len(expected["overall"]) > len(expected["difference"]) > 1
    for contrast, values in expected.items():
        cross = found.sel(contrast=contrast, estimate="cross")
        low, high = reference.studentised_interval(values.to_numpy())
        ours = [cross[name].item() for name in ("families", "effect_mean", "effect_low", "effect_high")]
        assert ours == pytest.approx([len(values), values.mean(), low, high])
    logp = found["patched_logp"].sel(kind="cross")
    to_source = logp.sel(candidate="source") > logp.sel(candidate="base")
    hits = (to_source.sel(direction=DIRECTIONS[0]) * 0.5 + ~to_source.sel(direction=DIRECTIONS[1]) * 0.5).groupby(
        "family"
    )
    assert found["interchange_accuracy"].sel(contrast="overall", estimate="cross") == pytest.approx(hits.mean().mean())
    xr.testing.assert_allclose(analysis.contrasts(found)["effect_low"], found["effect_low"])


def test_resampling_in_parts_draws_what_one_call_would(monkeypatch):
    values = np.random.default_rng(1).normal(size=(2, 7))
    monkeypatch.setattr(intervals, "_MOST_DRAWS", 7 * 33)
    draws = np.random.default_rng(5).integers(7, size=(100, 7))
    np.testing.assert_allclose(intervals.resampled_means(values, 5, 100), values[:, draws].mean(axis=-1))


def test_a_region_that_only_some_pairs_mark_is_averaged_over_those(model):
    table = MINIMAL_PAIRS.replace("{other:dean}", "dean").replace("{other:poet}", "poet")
    found = study.map_sites(study.dev_gate(model=model(), pairs=write("pairs.csv", table)))["map"]
    other = found.sel(region="other", layer=1)
    absent = np.array(["{other" not in rows(table)[number]["base"] for number in found["pair"].values])
    assert 0 < absent.sum() < len(absent) and (other["log_odds"].isnull().all("direction") == absent).all()
    expected = other["log_odds"][~absent].mean("direction").groupby("family").mean().mean()
    assert other["effect_mean"].sel(contrast="overall").item() == pytest.approx(expected)
    assert "have the region other" in ok("map") and "it has no region other" in refused("explore", "--site", "other@1")


def test_a_chat_template_keeps_each_site_on_its_word(tmp_path):
    tokenizer = tiny.rehearsal_tokenizer()
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}Q: {{ m.content }}\n{% endfor %}A:\n"
    folder = tiny.save(tiny.build("llama"), tmp_path / "chat", tokenizer)
    row = {"base": "Who is the {one:guard}?\nIt is the {two:poet} or", "base_answer": "dean", "source_answer": "pilot"}
    found = study.patch(
        folder, [row | {"source": row["base"].replace("guard", "baker")}], ["one@1", "two@2"], chat=True
    )
    assert found["site_token"].values.tolist() == [[[" guard", " poet"], [" baker", " poet"]]]
    assert "chat template" in found.attrs["deviations"]


@pytest.mark.slow
def test_causalgyms_sample_gives_its_figures_on_pythia():
    folder, name = outside("causalgym"), "EleutherAI/pythia-70m"
    try:
        transformers.utils.cached_file(name, "model.safetensors", local_files_only=True)
    except OSError:
        pytest.skip(f"{name} has not been downloaded")
    run = study.map_sites(study.dev_gate(model=name, pairs=folder), region=[f"span{number}" for number in range(1, 5)])
    with (folder / "right.csv").open() as file:
        published = [row for row in csv.DictReader(file) if row["method"] == "vanilla"]
    means = run["map"]["effect_mean"].sel(contrast="overall", estimate="cross")
    ours = [means.sel(region=f"span{row['pos']}", layer=int(row["layer"])).item() for row in published]
    assert len(ours) == 24 and ours == pytest.approx([float(row["log_odds"]) for row in published], abs=1e-2)
