"""The report and the export."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from patchstudy import analysis
from patchstudy.analysis.reports import export
from patchstudy.analysis.wording.markup import markdown
from patchstudy.analysis.wording.parts import Bullets, Heading, Notice, Table, Verbatim
from support import FAMILIES, ROOT, Page, edit, load, ok, refused, small_study, write

_MARKDOWN = MarkdownIt().enable(["table", "strikethrough"])


def test_a_confirmed_runs_report_is_whole_and_self_contained(confirmed):
    page = Page(confirmed)
    assert page.tags.count("img") == 5 and all(link.startswith(("data:", "#")) for link in page.links)
    for words in ("counterfactual", "Supplementary", "Limits of the protocol", "Every attempt", "dry run", "Methods"):
        assert words in page.text
    assert f"{load(confirmed, 'confirmation')['effect_low'][0, 0].item():.4f}" in page.text
    assert "significan" not in page.text and "`" not in page.text
    assert not re.search(r"(?i)confirmatory(?! \(a rehearsal\))", page.text)
    own = load(confirmed, "confirmation").sel(estimate="cross", contrast="first_mention")
    finding = "mentioned first {:.2f} nats {:.2f} to {:.2f}"
    assert finding.format(*(own[f"effect_{end}"].item() for end in ("mean", "low", "high"))) in page.first
    assert "garden-path comma" in page.first and "were fixed" in page.first and "too narrow" in page.first
    assert page.tags.index("table") < page.tags.index("img") < page.tags.index("details")


def test_a_custom_study_is_described_in_its_own_terms():
    ok("dev-gate", "--run", "run", "--study", small_study("study", "passive"), "--model", "rehearsal")
    page = Page("run")
    assert "removed" not in page.first and "garden-path comma" not in page.first and len(page.first) < 800
    assert "the {first} was {event} by the {second}." in page.text and "constructions.active removed" in page.text


def test_a_failed_gates_report_explains_and_gives_a_next_step(failed):
    page = Page(failed)
    short = (~load(failed, "development")["stratum_passed"]).sum().item()
    assert all(words in page.first for words in ("Gate failed", f"in {short} of 8 strata", "patchstudy amend"))
    assert "Families that failed" in page.text and "Choice by order" in page.text and "`" not in page.text


def test_an_edited_result_is_flagged_in_the_report_and_not_exported(confirmed):
    load(confirmed, "confirmation").assign_attrs(model="gemma").to_netcdf(confirmed / "confirmation.nc")
    first = Page(confirmed).first
    assert (
        "confirmation.nc is missing or has changed" in first and "Unverified" in first and "Confirmatory" not in first
    )
    assert "WARNING" in repr(analysis.open_run(confirmed))
    assert "changed after the run" in refused("export", confirmed)


def test_exported_tables_hold_the_files_numbers_and_their_stamp(confirmed):
    ok("export", confirmed, "--out", "out", "--figures", "svg")
    logp, table = load(confirmed, "confirmation")["patched_logp"], pd.read_csv("out/confirmation-patched_logp.csv")
    np.testing.assert_allclose(
        table.set_index(list(logp.dims))["patched_logp"].to_xarray().reindex_like(logp), logp, rtol=1e-12
    )
    assert set(table["evidence"]) == {"confirmatory"}
    for suffix in ("tex", "md"):
        assert "dry run" in Path(f"out/confirmation-contrasts.{suffix}").read_text()
    assert "effect on log odds (nats)" in Path("out/confirmation-forest.svg").read_text()
    long, effect = pd.read_csv("out/confirmation-long.csv"), analysis.effects(load(confirmed, "confirmation"))["E"]
    assert len(long) == 768 and all(name.isidentifier() for name in long)
    np.testing.assert_allclose(
        long.groupby([*effect.dims])["effect"].mean().to_xarray().reindex_like(effect), effect, atol=1e-12
    )


@pytest.mark.slow
def test_lme4_fits_the_long_table_as_the_manual_shows(confirmed):
    if not shutil.which("Rscript") or subprocess.run(["Rscript", "-e", "library(lme4)"]).returncode:
        pytest.skip("R with lme4 is not installed")
    ok("export", confirmed, "--out", "paper")
    [code] = re.findall(r"```r\n(.*?)```", (ROOT / "docs" / "paper.md").read_text(), re.S)
    printed = subprocess.check_output(["Rscript", "-e", code, "-e", "cat(fixef(.Last.value)[1])"], text=True)
    expected = load(confirmed, "confirmation")["effect_mean"].sel(estimate="cross", contrast="first_mention").item()
    assert float(printed.split()[-1]) == pytest.approx(expected, abs=1e-5)


@pytest.fixture
def hostile(model):
    """All four families have awkward names, and two of them are seen."""
    ok("init", "study")
    names = {"assisted": "<script>a", "praised": "=1+1", "followed": "<script>b", "warned": "=1+1[/b]"}
    write("study/families.csv", FAMILIES)
    for old, new in names.items():
        edit("study/families.csv", old, new)
    edit("study/study.toml", "first_mention.C", r"'\input{x}$&%_<b>'.C")
    edit("study/study.toml", "role_selective.D", "'主語 λ é ð «`\"--'.D")
    edit("study/study.toml", 'name = "V4"', 'name = "# *Mine*"\nquestion = "1. <script>[a](b)?"')
    ok("register", "--run", "run", "--study", "study", "--model", model())
    ok("dev-gate", "--run", "run")
    assert r"\input{x}$&%_<b>" in ok("explore", "--run", "run")
    assert {name[0] for name in load("run", "exploration")["family"].values} == {"<", "="}
    return "run"


@pytest.mark.slow
def test_users_text_stays_text(hostile):
    page = Page(hostile)
    assert not {"script", "b"} & set(page.tags) and "<script>" in page.text
    assert "<b>" not in analysis.open_run(hostile)._repr_html_()
    ok("export", hostile, "--out", "out")
    cells = {
        cell for path in Path("out").glob("*.csv") for cell in pd.read_csv(path).values.flat if isinstance(cell, str)
    }
    assert any(cell.startswith("'=1+1") for cell in cells) and not any(cell.startswith("=") for cell in cells)
    latex = "".join(path.read_text() for path in Path("out").glob("*.tex"))
    assert r"\textbackslash{}input\{x\}\$\&\%\_\textless{}b" in latex and r"\textless{}script" in latex
    assert r"\input" not in latex
    for file in ("out/results.md", "out/methods.md", "run/preregistration.md"):
        page = Page(file=write("page.html", _MARKDOWN.render(Path(file).read_text())))
        assert not {"script", "b", "a", "em", "ol"} & set(page.tags) and r"\input{x}$&%_<b>" in page.text
    if shutil.which("pdflatex"):
        inputs = "".join(rf"\input{{{path}}}\clearpage" for path in sorted(Path("out").glob("*.tex")))
        write("paper.tex", rf"\documentclass{{article}}\begin{{document}}{inputs}\end{{document}}")
        subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper.tex"], check=True)
        assert "Missing character" not in Path("paper.log").read_text(errors="replace")


@given(st.text("\\`*_[]()<>&#|~^$!-+=.:1a \n", min_size=1, max_size=12).filter(str.strip))
def test_any_text_survives_markdown(text):
    parts = [Heading(text), text, Bullets(text, [text]), Table("", text, pd.DataFrame({text: [text]}))]
    tokens = _MARKDOWN.parse(markdown([*parts, Notice(" ".join(text.split())), Verbatim(text)]))
    inlines = [token.children for token in tokens if token.type == "inline"]
    assert [[(child.type, child.content) for child in own] for own in inlines] == [
        [("text", " ".join(text.split()))]
    ] * 8
    assert tokens[-1].content == f"{text}\n"


def test_exported_names_differ_by_more_than_letter_case():
    names = ["forest-a.pdf", "forest-A.pdf", "forest-A-2.pdf", "forest-a.csv"]
    found = export.told_apart((name, name.encode()) for name in names)
    assert list(found) == ["forest-a.pdf", "forest-A-2.pdf", "forest-A-2-2.pdf", "forest-a.csv"]
    assert [data.decode() for data in found.values()] == names
