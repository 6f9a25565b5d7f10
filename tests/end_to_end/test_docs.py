"""The tutorial, the notebook and the Makefile, run as written."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import nbclient
import nbformat
import pytest

from patchstudy import analysis
from patchstudy.traces.models import architectures
from support import PAIRS, ROOT, ok, tiny, write


@pytest.mark.slow
def test_the_tutorial():
    """As it is written, but for the model, whose name leads to a tiny one here."""
    shutil.copytree(ROOT / "docs", "docs")
    tiny.reflexive(Path("openai-community/gpt2"), Path("docs/reflexives.csv").read_text())
    for language, block in re.findall(r"```(sh|toml)\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.S):
        if language == "toml":
            write("my-study/study.toml", block)
            continue
        for program, *arguments in map(shlex.split, block.splitlines()):
            ok(*arguments) if program == "patchstudy" else subprocess.run([program, *arguments], check=True)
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


def test_make_passes_users_text_as_text():
    awkward = "it's a $(shell touch x) `touch y` run"
    settings = [f"RUN={awkward}", "MODEL=one two", "STUDY=my study.toml", "REMOTE=1", r"PATCHSTUDY=printf '%s\n'"]
    command = ["make", "--silent", "--file", ROOT / "Makefile", "--assume-old=install", "dev-gate", *settings]
    words = subprocess.check_output(command, env={"PATH": os.environ["PATH"]}, text=True).splitlines()
    assert words[:7] == ["dev-gate", "--model", "one", "--model", "two", "--study", "my study.toml"]
    assert words[7:] == ["--run", awkward, "--remote"]
    assert not os.listdir()  # noqa: PTH208


def test_links_between_the_docs_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    targets = [page.parent / link for page in pages for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())]
    assert targets and [target for target in targets if not target.exists()] == []


def test_the_manual_lists_the_table_of_architectures(capsys):
    runpy.run_module(architectures.__name__, run_name="__main__")
    assert capsys.readouterr().out in (ROOT / "docs" / "models.md").read_text()
