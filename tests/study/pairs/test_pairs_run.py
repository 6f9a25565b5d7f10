"""A study of minimal pairs through each command, under the rules of evidence."""

import html
from pathlib import Path

import pandas as pd
import pytest

from patchstudy import analysis, study
from patchstudy.analysis.results import result_type
from patchstudy.study.record.folder.parts import Parts
from support import (
    HYPOTHESES,
    MINIMAL_PAIRS,
    append,
    edit,
    events,
    fail_on_call,
    load,
    ok,
    pairs_study,
    refused,
    rows,
    throw,
    write,
)


def test_the_files_hold_the_contracts_variables(paired):
    gate, patched = load(paired, "development"), load(paired, "confirmation")
    assert gate["baseline_logp"].dims == ("model", "pair", "condition", "candidate")
    assert patched["patched_logp"].dims == ("pair", "direction", "kind", "candidate")
    assert patched["log_odds"].dims == ("pair", "direction", "kind")
    assert patched["contrast"].values.tolist() == ["overall", "short", "long", "difference"]
    assert sorted([*gate["pair"].values, *patched["pair"].values]) == list(range(12))
    assert not {*gate["family"].values} & {*patched["family"].values}
    assert patched["note"].values.tolist() == [rows(MINIMAL_PAIRS)[n]["note"] for n in patched["pair"].values]
    assert all({"units", "long_name"} <= {*variable.attrs} for variable in patched.data_vars.values())
    assert patched.attrs["evidence"] == "confirmatory" and "chosen after exploring" in patched.attrs["deviations"]
    assert "audit passed" in ok("audit", paired)


def test_sites_are_frozen_before_any_score_and_cannot_change(model, monkeypatch):
    ok("dev-gate", "--run", "run", "--study", pairs_study(), "--model", model())
    assert "No site is named" in refused("confirm")
    for site, cause in {
        "verb@1": "not a region",
        "end@8": "from 0 to 7",
        "end@1.4": "0 to 3",
        "end": "not a site",
    }.items():
        assert cause in refused("confirm", "--site", site)
    with monkeypatch.context() as patch:
        fail_on_call(patch, Parts, "save", [1], throw(KeyboardInterrupt()))
        refused("confirm", "--site", "end@3.mlp", "--site", "Subject@1")
    assert events("run", "started")[-1]["request"] == {"sites": ["subject@1", "end@3.mlp"]}
    assert "frozen with a swap at subject@1 + end@3.mlp" in refused("confirm", "--site", "end@2")
    assert "at subject@1 + end@3.mlp" in ok("confirm")
    assert "frozen with" in refused("confirm", "--site", "end@2")
    assert "EXPLORATORY" in ok("explore", "--site", "end@2")


def test_a_second_look_at_other_sites_is_exploratory(paired, model):
    def stamp(name, table, *sites, hypotheses=HYPOTHESES):
        append(Path(pairs_study(name, table), "study.toml"), hypotheses)
        run = study.dev_gate(paired.with_name(name), model=model(), study=name)
        return study.confirm(run, site=sites)["confirmation"].attrs

    assert stamp("same", MINIMAL_PAIRS, "end@4.1", "subject@2")["evidence"] == "confirmatory"
    hindsight = stamp("turn", MINIMAL_PAIRS, "end@4.1", "subject@2", hypotheses=HYPOTHESES.replace("Posi", "Nega"))
    assert hindsight["evidence"] == "exploratory"
    other = stamp("other", MINIMAL_PAIRS, "end@5")
    assert other["evidence"] == "exploratory" and "already seen" in other["deviations"]
    turned = MINIMAL_PAIRS.replace("base,source,base_answer,source_answer", "source,base,source_answer,base_answer")
    assert stamp("turned", turned.replace("{other:", "{last:"), "end@6")["evidence"] == "exploratory"


def test_an_amendment_confirms_only_on_new_families(paired, model):
    folder = study.amend(paired, "child", "another site")
    edit(folder / "study.toml", "sites = []", 'sites = ["end@5"]')
    assert "would be stamped exploratory" in ok("check", "--study", folder, "--model", model())
    seen = {*load(paired, "confirmation")["family"].values}
    table = pd.read_csv(folder / "pairs.csv")
    new = table[table["family"].isin(seen)].replace("The ", "A ", regex=True).assign(family=lambda t: t["family"] + "2")
    pd.concat([table[~table["family"].isin(seen)], new]).to_csv(folder / "pairs.csv", index=False)
    attrs = study.confirm(study.dev_gate(study=folder, model=model()))["confirmation"].attrs
    assert (attrs["evidence"], attrs["sites"]) == ("confirmatory", "end@5")
    assert "another site" in attrs["deviations"] and "chosen after exploring" not in attrs["deviations"]


def test_a_failed_gate_allows_a_map_but_no_confirmation(model):
    run = study.dev_gate(model=model(), pairs=write("pairs.csv", MINIMAL_PAIRS))
    gate = run["development"].isel(model=0)
    logp = gate["baseline_logp"].values
    right = pd.Series((logp[:, 0, 0] > logp[:, 0, 1]) / 2 + (logp[:, 1, 1] > logp[:, 1, 0]) / 2)
    shares = right.groupby(gate["construction"].values, sort=False).mean()
    assert (gate["prompts_correct"] / gate["prompts"]).values.tolist() == pytest.approx(shares.tolist())
    assert shares.min() < 0.75 and run.state == "gate failed"
    assert "No model has passed" in refused("confirm", "--site", "end@1")
    assert "EXPLORATORY" in ok("map", "--region", "end")
    assert "Gate FAILED" in study.report(run).read_text()


def test_a_prompt_on_both_sides_is_disclosed_and_a_whole_pair_cannot_confirm(model):
    table = "split,family,base,source,base_answer,source_answer\ndev,a,The guard,The poet,was,the\n"
    table += "test,b,The dean,The pilot,was,the\ntest,c,The poet,"
    said = ok("check", "--model", model(), "--pairs", write("pairs.csv", table + "The baker,was,the\n"))
    assert "1 prompt stands on both sides" in said and "stamped confirmatory" in said
    assert "stamped exploratory" in ok(
        "check", "--model", model(), "--pairs", write("pairs.csv", table + "The guard,a,b\n")
    )


@pytest.mark.parametrize(
    ("name", "variable"),
    [
        ("development", "prompts_correct"),
        ("map", "effect_low"),
        ("confirmation", "log_odds"),
        ("confirmation", "share_recovered"),
    ],
)
def test_the_audit_recomputes_each_derived_number(paired, name, variable):
    dataset = load(paired, name)
    dataset[variable] = dataset[variable].fillna(0) + 1
    assert any(variable in problem for problem in result_type(dataset).verify(dataset))


@pytest.mark.slow
def test_users_text_stays_text_in_the_report_and_the_export(model):
    awkward = "=<b>$x_1$&"
    table = MINIMAL_PAIRS.replace(",long,", f",{awkward},").replace(",note", ",model")
    run = study.explore(study.dev_gate(model=model(), pairs=write("pairs.csv", table)), site="end@2")
    page, files = study.report(run).read_text(), {path.name: path for path in study.export(run)}
    assert html.escape(awkward) in page and awkward not in page
    exported = pd.read_csv(files["exploration-log_odds.csv"])
    assert {*exported["construction"]} == {"short", f"'{awkward}"} and {*exported["model"]} == {
        run.patching.attrs["model"]
    }
    assert exported["log_odds"].tolist() == pytest.approx(run.patching["log_odds"].values.ravel())
    assert (
        exported["column_model"].str.len().max() == 1 and awkward not in files["exploration-contrasts.tex"].read_text()
    )


def test_power_and_combine_take_a_run_of_pairs(paired, model):
    assert "overall (cross):" in ok("power", paired, "--effect", 1) and "like this run's" in ok(
        "power", paired, "--accuracy", 0.9
    )
    other = study.explore(study.dev_gate(model=model(), study=pairs_study()), site="end@2")
    both = analysis.combine([paired, other])
    assert both["evidence"].values.tolist() == ["confirmatory", "exploratory"]
    assert both["log_odds"].count() == 12 * 2 * 3


def test_patch_leaves_nothing_behind_and_v4_takes_no_sites(model, passed):
    before = sorted(Path().rglob("*"))
    found = study.patch(model(), pd.DataFrame(rows(MINIMAL_PAIRS)).drop(columns="family"), "end@1", construction="long")
    assert found.sizes["pair"] == found.sizes["family_name"] == 6 and sorted(Path().rglob("*")) == before
    assert "stands in its study file" in refused("confirm", "--run", passed, "--site", "end@1")
