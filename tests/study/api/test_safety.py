"""Nothing is spent, replaced or lost that the user did not ask for."""

import os
import shutil
import subprocess
import weakref
from pathlib import Path
from random import Random

import pandas as pd
import pytest
import xarray as xr

from patchstudy import analysis, study
from patchstudy.analysis import figures
from patchstudy.analysis.stats import hypotheses
from patchstudy.study import cli
from patchstudy.study.api import lookup
from patchstudy.study.record.folder import source
from patchstudy.traces.backends.local import Local
from support import (
    PAIRS,
    ROOT,
    Page,
    edit,
    fail_on_call,
    invoke,
    load,
    ok,
    pairs_study,
    refused,
    stored_runs,
    throw,
    write,
)


def chain(*words):
    with pytest.raises(SystemExit) as end:
        cli.run([*map(str, words)])
    return end.value.code


def test_a_chain_loads_a_model_once_for_its_stages_and_never_holds_two(model, monkeypatch):
    loaded, start = [], Local.__init__

    def watch(self, module, checkpoint):
        assert all(earlier() is None for earlier in loaded)
        loaded.append(weakref.ref(module))
        start(self, module, checkpoint)

    monkeypatch.setattr(Local, "__init__", watch)
    first, second = (["dev-gate", "--study", pairs_study(name), "--model", model(name)] for name in ("gpt2", "llama"))
    assert not chain(*first, "--then", "explore", "--site", "end@1", "--edit", "mean", "--then", *second)
    assert [each() for each in loaded] == [None, None]


@pytest.fixture
def two_studies():
    for name, site in {"mine": "subject@1", "theirs": "subject@2"}.items():
        edit(f"{pairs_study(name)}/study.toml", "sites = []", f'sites = ["{site}"]')


@pytest.mark.slow
def test_two_chains_in_one_folder_each_confirm_their_own_study(two_studies, model, monkeypatch):
    def theirs():
        assert not chain("dev-gate", "--study", "theirs", "--model", model("gpt2"), "--then", "confirm")
        ok("dev-gate", "--model", "rehearsal", "--run", "runs/unspent")

    fail_on_call(monkeypatch, lookup, "reopen", [1], theirs)
    steps = [
        "map",
        "--region",
        "end",
        "--then",
        "confirm",
        "--then",
        "amend",
        "runs/latest",
        "next",
        "--reason",
        "why",
        "--then",
        "report",
    ]
    assert not chain("dev-gate", "--study", "mine", "--model", model(), "--then", *steps)
    [mine], [other] = Path("runs").glob("pairs-llama-*"), Path("runs").glob("pairs-gpt2-*")
    assert [load(run, "confirmation").attrs["sites"] for run in (mine, other)] == ["subject@1", "subject@2"]
    assert (mine / "report.html").exists() and "subject@1" in Path("next/study.toml").read_text()
    assert analysis.open_run("runs/unspent").results == ["development"]


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        (["dev-gate", "--model", "rehearsal", "--then", "confirm", "--then", "export", "--figures", "gif"], "gif"),
        (["dev-gate", "--model", "rehearsal", "--then", "confirm", "--then", "reprot"], "no command 'reprot'"),
        (["check", "--model", "rehearsal", "--then", "confirm"], "leaves it no one run"),
    ],
)
def test_a_chain_that_cannot_end_does_not_start(steps, cause):
    assert cause in chain(*steps) and not Path("runs").exists()


def test_makes_targets_form_one_chain():
    command = ["make", "--silent", "--file", ROOT / "Makefile", "--assume-old=install", "PATCHSTUDY=echo"]
    said = subprocess.check_output([*command, "dev-gate", "confirm", "report"], env={"PATH": os.environ["PATH"]})
    assert said.decode().splitlines() == ["dev-gate --then confirm --then report runs/latest"]


def test_a_bare_confirm_names_its_run_before_it_scores(passed):
    ok("dev-gate", "--run", passed)
    said = invoke("confirm").stderr
    assert said.index("Taking the latest run, passed: “V4” on rehearsal") < said.index("Families")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("paper/main.pdf", ["export", "passed", "--out", "paper"]),
        ("paper/methods.md", ["export", "passed", "--out", "paper"]),
        ("paper/report.html", ["report", "passed", "--out", "paper"]),
        ("paper/index.html", ["report", "passed", "--out", "paper/index.html"]),
        ("passed/report.html", ["report", "passed"]),
        ("paper/combined.nc", ["compare", "passed", "failed", "--out", "paper"]),
        ("paper/forest.pdf", ["panel", "--model", "rehearsal", "--model", "other", "--out", "paper"]),
        ("paper/study.toml", ["init", "paper"]),
        ("paper/notes.txt", ["amend", "passed", "paper", "--reason", "why"]),
        ("paper/preregistration.md", ["register", "--model", "rehearsal", "--run", "paper"]),
        ("paper/.gitattributes", ["dev-gate", "--model", "rehearsal", "--run", "paper"]),
        ("paper/parts/development/a.tex", ["dev-gate", "--model", "rehearsal", "--run", "paper"]),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
@pytest.mark.slow
def test_a_users_file_survives_every_command_that_writes(passed, failed, name, command):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    write(name, "mine")
    before = contents(".")
    assert Path(name).parts[0] in refused(*command)
    assert {path: data for path, data in contents(".").items() if path.name != ".lock"} == {
        path: data for path, data in before.items() if path.name != ".lock"
    }


@pytest.mark.slow
def test_our_own_files_are_written_again_until_the_user_edits_one():
    Path("paper").mkdir()
    write("paper/main.tex", "mine")
    for word in ("guard", "poet"):
        ok("surprisal", "--model", "rehearsal", "--items", write("a.txt", f"The {word} left."))
        ok("export", "--out", "paper")
        ok("report", "--out", "paper")
    assert "poet" in Path("paper/surprisal-words.csv").read_text() and Path("paper/main.tex").read_text() == "mine"
    edit("paper/methods.md", "# Methods", "# My methods")
    before = contents("paper")
    assert "- methods.md" in refused("export", "--out", "paper") and contents("paper") == before


def test_a_file_in_the_place_of_the_latest_link_stays():
    Path("runs").mkdir()
    write("runs/latest", "notes on my latest runs")
    ok("surprisal", "--model", "rehearsal", "--items", write("items.csv", PAIRS))
    assert Path("runs/latest").read_text() == "notes on my latest runs"


def test_the_report_of_an_older_run_is_put_aside_once():
    stored_runs("2-rules")
    write("runs/lines/report.html", "written before hashes were kept, and perhaps edited")
    for _ in range(2):
        ok("report", "runs/lines")
    assert "perhaps edited" in Path("runs/lines/report-earlier.html").read_text()


def test_a_confirmation_whose_analysis_fails_finishes_without_its_model(two_studies, model, monkeypatch):
    folder = shutil.copytree(model(), "model")
    run = study.dev_gate("runs/a", study="mine", model=folder).path
    shutil.copytree(run, "elsewhere/a")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        fail_on_call(patch, hypotheses, "with_verdicts", [1], throw(ZeroDivisionError()))
        study.confirm(run)
    unbroken = study.confirm("elsewhere/a").patching
    shutil.rmtree(folder)
    mended = source.files() | {"traces/kernel.py": b"an upgrade"}
    monkeypatch.setattr(source, "files", lambda: mended)
    found = study.confirm(run, disclose="the analysis was mended").patching
    xr.testing.assert_equal(found, unbroken)
    assert found.attrs["evidence"] == "confirmatory" and "ZeroDivisionError" in found.attrs["reruns"]
    assert "the analysis was mended" in found.attrs["deviations"] and "audit passed" in ok("audit", run)


_PARTS = 9  # of our names, since a table has at most 50 columns
SEEDS = range(1, int(os.environ.get("SEQUENCES", 2)))
# Those that a table gives a meaning to, and that so cannot be a column of the user's.
_MEANINGFUL = {"family", "construction", "split", "base", "source", "base_answer", "source_answer"}


@pytest.fixture(scope="module")
def our_names(_paired, tmp_path_factory):
    """Every variable, dimension, attribute and exported column of a whole study, and of every stored one."""
    folder = tmp_path_factory.mktemp("names")
    for version in (1, "2-lists", "2-subspaces"):
        stored_runs(version, folder / str(version))
    names = {
        "run",
        "effect",
        "cross",
        "random",
        "whole",
        "mean",
        "low",
        "high",
        "row",
        "column_effect",
        "column_passed",
    }
    for file in [*_paired.rglob("*.nc"), *folder.rglob("*.nc")]:
        dataset = xr.load_dataset(file)
        names |= {*dataset.variables, *dataset.dims, *dataset.attrs}
    return sorted(name for name in names - _MEANINGFUL if name.islower() and len(name) <= 40)


def study_with(columns, labels):
    """The names go to columns, and the labels to families, constructions, regions, contrasts and hypotheses."""
    one, other, region, contrast, *families = labels
    Path("study").mkdir()
    rows = [
        {
            "family": family,
            "construction": construction,
            "base": f"The {{{region}:guard}} {index} {verb}",
            "source": f"The {{{region}:poets}} {index} {verb}",
            "base_answer": "is",
            "source_answer": "are",
        }
        | {name: f"mine {name} {index}" for name in columns}
        for index, family in enumerate(families)
        for construction, verb in ((one, "left"), (other, "paid"))
    ]
    pd.DataFrame(rows).to_csv("study/pairs.csv", index=False)
    lines = [f'sites = ["{region}@1"]', "[gate]", "fraction = 0.01", "[contrasts]"]
    lines += [f"{contrast} = {{ {one} = 1, {other} = -1 }}"]
    lines += [f'[hypotheses.{name}]\ncontrast = "{contrast}"\ndirection = "positive"' for name in families[:2]]
    write("study/study.toml", "\n".join(lines))


@pytest.mark.parametrize("seed", [0, *SEEDS])
@pytest.mark.slow
def test_our_names_serve_as_a_users_columns_and_labels(our_names, model, seed):
    random = Random(seed)
    worst = [
        "passed",
        "effect",
        "region",
        "layer",
        "hypothesis",
        "verdict",
        "evidence",
        "model",
        "run",
        "column_effect",
    ]
    columns = [*dict.fromkeys(worst + our_names[seed % _PARTS :: _PARTS])]
    study_with(columns, random.sample(our_names, 10))
    run = study.confirm(study.map_sites(study.dev_gate(study="study", model=model())))
    assert "audit passed" in ok("audit", run.path) and "Predicted Verdict" in Page(run.path).first
    ok("export", run.path, "--out", "paper")
    exported = pd.read_csv("paper/confirmation-long.csv")
    assert exported["effect"].dtype == float and set(exported["evidence"]) == {"confirmatory"}
    figures.forest(run.patching)
    assert analysis.contrasts(run.patching)["effect_mean"].equals(run.patching["effect_mean"])
    for table in (
        exported,
        analysis.tidy(run.patching, "log_odds"),
        analysis.tidy(analysis.combine([run]), "margin"),
    ):
        found = {cell.split()[1]: title for title, cell in table.iloc[0].items() if str(cell).startswith("mine ")}
        assert sorted(found) == sorted(columns)
        assert all(title.endswith(name) for name, title in found.items())


def test_a_column_of_items_hides_neither_a_score_nor_the_stamp(model):
    names = ["evidence", "surprisal", "region", "column_region", "model", "self"]
    items = write("a.csv", f"r1,r2,{','.join(names)}\nThe guard,left,{','.join(f'my {name}' for name in names)}\n")
    study.export(study.run_surprisal(model=model(), items=items), out="tables")
    [row, *_] = pd.read_csv("tables/surprisal-words.csv").to_dict("records")
    assert (row["evidence"], row["region"]) == ("descriptive", "r1") and row["surprisal"] > 0
    assert {f"my {name}" for name in names} <= set(row.values())
