"""The report, the exports and the figures."""

import html.parser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from patchstudy import analysis
from support import FAMILIES, edit, load, ok, refused, write


class Page(html.parser.HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        ok("report", run)
        self.feed((Path(run) / "report.html").read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_a_confirmed_runs_report_is_whole_and_self_contained(confirmed):
    page = Page(confirmed)
    assert page.tags.count("img") == 4 and all(link.startswith(("data:", "#")) for link in page.links)
    for words in ("counterfactual", "Supplementary", "Limits of the protocol", "Every attempt", "dry run", "Methods"):
        assert words in page.text
    assert f"{load(confirmed, 'confirmation')['effect_low'][0, 0].item():.4f}" in page.text
    assert "significan" not in page.text


def test_a_failed_gates_report_explains_and_gives_a_next_step(failed):
    text = Page(failed).text
    assert all(words in text for words in ("gate failed", "Families that failed", "Choice by order", "amend"))


def test_an_edited_result_is_flagged_in_the_report_and_not_exported(confirmed):
    load(confirmed, "confirmation").assign_attrs(model="gemma").to_netcdf(confirmed / "confirmation.nc")
    assert "has changed since the run wrote it" in Page(confirmed).text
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


@pytest.fixture
def hostile(model):
    """All four families have awkward names, and two of them are seen."""
    ok("init", "study")
    names = {"assisted": "<script>a", "praised": "=1+1", "followed": "<script>b", "warned": "=1+1[/b]"}
    write("study/families.csv", FAMILIES)
    for old, new in names.items():
        edit("study/families.csv", old, new)
    edit("study/study.toml", "first_mention.C", r"'\input{x}$&%_<b>'.C")
    ok("dev-gate", "--run", "run", "--study", "study", "--model", model())
    assert r"\input{x}$&%_<b>" in ok("explore", "--run", "run")
    assert {name[0] for name in load("run", "exploration")["family"].values} == {"<", "="}
    return "run"


def test_users_text_stays_text(hostile):
    page = Page(hostile)
    assert not {"script", "b"} & set(page.tags) and "<script>" in page.text
    assert "<b>" not in analysis.open_run(hostile)._repr_html_()
    ok("export", hostile, "--out", "out")
    cells = {
        cell for path in Path("out").glob("*.csv") for cell in pd.read_csv(path).values.flat if isinstance(cell, str)
    }
    assert any(cell.startswith("'=1+1") for cell in cells) and not any(cell.startswith("=") for cell in cells)
    latex, markdown = ("".join(path.read_text() for path in Path("out").glob(f"*.{end}")) for end in ("tex", "md"))
    assert r"\textbackslash{}input\{x\}\$\&\%\_\textless{}b" in latex and r"\textless{}script" in latex
    assert r"\input" not in latex and "<script>" not in latex + markdown
