"""The tutorial, the notebooks and the Makefile, run as written. `tests/pages` follows the other pages."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import nbclient
import nbformat
import pytest

from patchstudy import analysis
from patchstudy.study import cli
from patchstudy.study.cli import chain
from support import PAIRS, ROOT, ok, pages, tiny, write


@pytest.mark.slow
def test_the_tutorial():
    """As it is written, but for the model, whose name leads to a tiny one here."""
    shutil.copytree(ROOT / "docs", "docs")
    tiny.reflexive(Path("openai-community/gpt2"), Path("docs/reflexives.csv").read_text())
    assert not list(pages.follow(pages.DOCS / "tutorial.md", compares=False))
    run = analysis.open_run("runs/reflexives")
    assert run.patching.attrs["evidence"] == "confirmatory" and run.preregistration
    assert f"“gender” is: {run.patching['verdict'].item()}." in Path("paper/results.md").read_text()


@pytest.fixture
def surprised():
    ok("surprisal", "--run", "run", "--model", "rehearsal", "--items", write("items.csv", PAIRS), "--map")
    return "run"


@pytest.mark.parametrize(
    ("run", "figures"), [("confirmed", 5), ("failed", 2), ("addressed", 2), ("surprised", 2), ("paired", 3)]
)
@pytest.mark.slow
def test_the_notebook_runs_on_each_kind_of_run(request, monkeypatch, run, figures):
    monkeypatch.setenv("PATCHSTUDY_RUN", os.path.realpath(request.getfixturevalue(run)))
    notebook = nbclient.execute(nbformat.read(ROOT / "docs" / "results.ipynb", as_version=4))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == figures


@pytest.mark.slow
def test_the_first_notebook_confirms_and_plots_its_study():
    notebook = nbclient.execute(nbformat.read(ROOT / "docs" / "study.ipynb", as_version=4))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert '<progress value="1" max="1"></progress> Pairs' in shown and "mean ablation at name@2" in shown
    verdicts = analysis.open_run("pronouns").verdicts
    assert set(verdicts["verdict"]) == {"supported"} and set(verdicts["evidence"]) == {"confirmatory"}


def test_make_passes_users_text_as_text():
    awkward = "it's a $(shell touch x) `touch y` run"
    settings = [
        f"RUN={awkward}",
        "MODEL=one two",
        "STUDY=my study.toml",
        "REMOTE=1",
        "WORKERS=2",
        r"PATCHSTUDY=printf '%s\n'",
    ]
    command = ["make", "--silent", "--file", ROOT / "Makefile", "--assume-old=install", "dev-gate", *settings]
    words = subprocess.check_output(command, env={"PATH": os.environ["PATH"]}, text=True).splitlines()
    assert words[:7] == ["dev-gate", "--model", "one", "--model", "two", "--study", "my study.toml"]
    assert words[7:] == ["--run", awkward, "--remote", "--workers", "2"]
    assert not os.listdir()  # noqa: PTH208


def test_every_command_in_the_manual_has_the_flags_that_it_is_given():
    every_page = [ROOT / "README.md", *pages.DOCS.rglob("*.md")]
    for language, _, text in (block for page in every_page for block in pages.blocks(page)):
        if language == "python":
            compile(text, "a page", "exec")
        for command, _ in pages.commands(language, text) if language in ("sh", "console") else ():
            program, *words = shlex.split(command, comments=True) or [""]
            if program == "patchstudy":
                cli._check_chain(chain.steps(words))  # which exits at a mistake


def test_a_page_that_shows_another_number_is_caught():
    printed = "│ end@9.9  │ 6.1093 │\nthe effect was −0.34 nats"
    assert not list(pages.missing("│ end@9.9 │ 6.11 …\n… was −0.34 nats", printed))
    assert list(pages.missing("│ end@9.9 │ 6.21 …\n… was 0.34 nats", printed)) == ["│ end@9.9 │ 6.21", "was 0.34 nats"]


def test_the_manual_stays_short():
    def words(*files):
        return sum(len(file.read_text().split()) for file in files)

    assert words(ROOT / "README.md") <= 900
    assert words(pages.DOCS / "tutorial.md", *pages.DOCS.glob("guides/*.md")) <= 9_000
    assert words(*pages.DOCS.rglob("*.md")) <= 34_000
