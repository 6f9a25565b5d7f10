"""The package works away from the checkout."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support import ROOT, install, load, pages

PACKAGES = ("study", "traces", "analysis")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_the_readmes_example(command, then):
    """With an installed command's Python, and then a line more."""
    example, shown = (text for language, _, text in pages.blocks(ROOT / "README.md") if language in ("python", "text"))
    assert not list(pages.missing(shown, run(command.with_name("python"), "-c", example + then)))


@pytest.fixture
def source(tmp_path):
    for name in PACKAGES:
        shutil.copytree(ROOT / name, tmp_path / "source" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


@pytest.mark.slow
def test_the_wheel_holds_every_file_and_runs_the_rehearsal(source):
    expected = {f"patchstudy/{p.relative_to(source)}" for n in PACKAGES for p in (source / n).rglob("*") if p.is_file()}
    run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", source)
    [wheel] = Path("dist").resolve().iterdir()
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == expected
    command = install(wheel, Path("venv").resolve())
    run_the_readmes_example(command, "study.confirm(study.dev_gate(model='rehearsal'))")
    assert load("runs/latest", "confirmation").attrs["interventions"] == 768


@pytest.mark.slow
def test_an_install_from_git_continues_a_run_from_elsewhere(source, passed):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--message", "test"]):
        run("git", "-C", source, *arguments)
    command = install(f"git+{source.as_uri()}", Path("venv").resolve())
    run_the_readmes_example(command, f"study.confirm({str(passed)!r})")
    assert "audit passed" in run(command, "audit", passed)
    assert load(passed, "confirmation").attrs["interventions"] == 768
