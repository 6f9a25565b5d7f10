"""One study on several models."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from patchstudy import analysis, study
from patchstudy.analysis import figures
from patchstudy.analysis.reports import comparison
from support import (
    HYPOTHESES,
    MINIMAL_PAIRS,
    PAIRS,
    Page,
    append,
    edit,
    events,
    load,
    ok,
    pairs_study,
    refused,
    tiny,
    write,
)


def at_a_site(folder="study", table=MINIMAL_PAIRS):
    edit(Path(pairs_study(folder, table), "study.toml"), "sites = []", 'sites = ["subject@2"]')
    return folder


@pytest.mark.slow
def test_a_panel_registers_every_model_first_and_reports_them_all(model, monkeypatch):
    monkeypatch.setattr(comparison, "_MOST_DRAWN", 3)
    append(Path(at_a_site(), "study.toml"), HYPOTHESES)
    models = [model(), tiny.save(tiny.build("llama", num_hidden_layers=4), Path("shallow"))]
    command = ["panel", "--study", "study", "--run", "p", "--map", *(f"--model={each}" for each in models)]
    ok(*command, "--register-only")
    assert [event["event"] for event in events("p-1") + events("p-2")] == ["frozen", "registered"] * 2
    assert "One of 2 models named together" in Path("p-2/preregistration.md").read_text()
    ok(*command)
    combined, maps = xr.load_dataset("comparison/combined.nc"), xr.load_dataset("comparison/maps-residual.nc")
    assert combined["evidence"].values.tolist() == ["confirmatory"] * 2
    page, lines = Page(file="comparison/report.html"), figures.maps_by_depth(maps).axes[0].lines[1:]
    for name, blocks, line in zip(("p-1", "p-2"), (8, 4), lines, strict=True):
        own = load(name, "confirmation")["effect_mean"]
        np.testing.assert_array_equal(combined["effect_mean"].sel(run=name), own)
        assert f"{abs(own[0, 0].item()):.2f}" in page.first
        np.testing.assert_allclose(maps["depth"].sel(run=name).dropna("layer"), np.linspace(0, 1, blocks))
        np.testing.assert_allclose(line.get_xdata()[:blocks], np.linspace(0, 1, blocks))
        mapped = load(name, "map")["effect_mean"].sel(region="subject", estimate="cross", contrast="overall")
        np.testing.assert_array_equal(line.get_ydata()[:blocks], mapped)
        for row in analysis.open_run(name).verdicts.itertuples():
            assert re.search(rf"{row.Index}, on .*?{abs(row.mean):.2f}.*? {row.verdict}", page.first)

    plots = comparison.Comparison.of([analysis.open_run("p-1"), analysis.open_run("p-2")]).plots()
    drawn = [name for stem in ("forest", "forest-2") for name in plots[stem].dataset["contrast"].values]
    assert drawn == combined["contrast"].values.tolist() and Path("comparison/forest-2-caption.txt").exists()

    study.compare(["p-1", study.dev_gate(study="study", model=model("gpt2"))], out="partial")
    assert "not shown: shallow" in Page(file="partial/report.html").first


@pytest.mark.slow
def test_each_run_keeps_its_stamp_whatever_its_state(confirmed, failed, twins):
    explored = study.explore(study.dev_gate("explored", model=twins[0]))
    page = Page(file=study.compare([confirmed, failed, explored], out="out"))
    combined = xr.load_dataset("out/combined.nc")
    assert combined["evidence"].values.tolist() == ["confirmatory", "gate", "exploratory"]
    assert combined["effect_mean"].notnull().all(["estimate", "contrast"]).values.tolist() == [True, False, True]
    for words in ("passed in 2 of 3", "confirmatory (a rehearsal)", "others on the development"):
        assert words in page.first
    names = [label.get_text() for label in figures.runs_forest(combined).axes[0].get_yticklabels()]
    assert [name.split("\n")[-1] for name in names] == ["confirmatory (a rehearsal)", "gate failed", "exploratory"]
    assert figures.runs_forest(analysis.combine([confirmed, explored])).axes[0].has_data()


@pytest.mark.slow
def test_gates_alone_and_studies_without_a_gate_are_compared(passed, failed, addressed, model):
    assert "passed in 1 of 2" in Page(file=study.compare([passed, failed])).first
    assert xr.load_dataset("comparison/combined.nc")["passed"].values.tolist() == [True, False]
    assert "carries the answer" in Page(file=study.compare([addressed, shutil.copytree(addressed, "copy")])).first
    runs = [study.run_surprisal(model=each, items=write("items.csv", PAIRS)) for each in ("rehearsal", model())]
    assert f"{abs(runs[1]['surprisal']['cost_mean'][0, 0].item()):.2f}" in Page(file=study.compare(runs)).first


@pytest.mark.slow
def test_runs_that_are_not_comparable_are_refused_with_the_reason(model, passed):
    def explored(name, site="subject@2", table=MINIMAL_PAIRS, on="llama", **flags):
        return study.explore(
            study.dev_gate(name, study=at_a_site(f"{name}-study", table), model=model(on), **flags), site=site
        ).path

    first = explored("first")
    for other, reason in [
        (passed, "another kind"),
        (explored("words", table=MINIMAL_PAIRS.replace("sailor", "poet")), "other pairs"),
        (explored("some", construction="long"), "construction"),
        (explored("block", "subject@3"), "patches subject@3"),
        (explored("part", "subject@2.mlp", on="gpt2"), "patches subject@2.mlp"),
        (study.register("empty", study="first-study", model=model()).path, "no result yet"),
        (first, "two different runs"),
    ]:
        assert reason in refused("compare", first, other)
    deeper = explored("deeper", "subject@3", on="gpt2")
    assert "is a run" in refused("compare", first, deeper, "--out", first) and not Path("comparison").exists()
    assert "different blocks" in Page(file=study.compare([first, deeper])).first
    load(deeper, "exploration").assign_attrs(evidence="confirmatory").to_netcdf(deeper / "exploration.nc")
    assert "exploration.nc is missing or has changed" in refused("compare", first, deeper)


def test_a_panel_that_cannot_run_freezes_nothing(model):
    shallow = tiny.save(tiny.build("llama", num_hidden_layers=2), Path("shallow"))
    with pytest.raises(study.Refusal, match="from 0 to 1"):
        study.panel(study=at_a_site(), model=[model(), shallow])
    assert "two models or more" in refused("panel", "--study", "study", "--model", shallow)
    assert not Path("runs").exists()
