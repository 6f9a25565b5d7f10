"""Runs of format 3 go on with their own rules, and their reports say where today's differ."""

import pytest
import xarray as xr

from patchstudy import analysis, study
from patchstudy.study.kinds import kind_of
from patchstudy.study.record.folder import older
from patchstudy.study.record.folder.run_folder import RunFolder
from support import Page, load, ok, stored_runs


def warnings_of(run):
    folder = RunFolder(run)
    return " ".join(line.text for line in older.for_a_report(kind_of(folder), folder) if line.is_warning)


@pytest.mark.parametrize("name", ["ablation", "named"])
@pytest.mark.slow
def test_a_gated_run_confirms_as_its_release_did(name):
    stored_runs("3-rules")
    ok("confirm", "--run", f"gated/{name}", "--disclose", "an upgrade")
    then, now = (load(f"{place}/{name}", "confirmation") for place in ("confirmed", "gated"))
    if name == "named":  # the rehearsal's lexical direction is nearly zero, so it magnifies rounding
        then, now = (each.sel(kind="cross", estimate="cross") for each in (then, now))
    numbers = [name for name, values in then.data_vars.items() if values.dtype.kind == "f"]
    xr.testing.assert_allclose(now[numbers], then[numbers], atol=1e-3, rtol=1e-3)
    assert now["verdict"].equals(then["verdict"]) and set(now.variables) == set(then.variables)
    assert "audit passed" in ok("audit", f"gated/{name}")


def test_a_report_gives_todays_share_and_verdict_and_warns_of_a_pooled_mean():
    stored_runs("3-rules")
    said = Page("confirmed/ablation").first
    assert "above 0.8 contradicted" in said and "“erased” removed 100% (100% to 100%) of the unpatched margin" in said
    assert "the verdict on “most” is supported: 1.00" in said and "“erased” has one mean for all of a span's" in said


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("judged", "By today's rules: The good sentence was the likelier in 100.0% (95% interval 66.1% to 100.0%)"),
        ("readers", "today's rule would read its materials otherwise"),
        ("misread", "today's rule would read its pairs otherwise"),
        ("misread", "the pairs' differences may cancel in the exploration"),
        ("masked", "today's rule would read its materials otherwise"),
    ],
)
def test_what_today_reads_otherwise_is_warned_of(name, words):
    stored_runs("3-rules")
    assert words in warnings_of(f"confirmed/{name}")


def test_a_renamed_v4_gets_the_intervals_of_pairs_and_an_older_run_is_told_them():
    stored_runs("3-rules")
    run = study.confirm(study.dev_gate("today/run", study="named", model="rehearsal"))
    today = run.patching.sel(contrast="first_mention", estimate="cross")
    ends = analysis.interval(today["family_effect"])
    for name in ("effect", "hypothesis"):
        for end in ("low", "high"):
            assert today[f"{name}_{end}"].item() == pytest.approx(ends[end].item())
    assert f"first_mention 0.93 ({ends.low.item():.2f} to {ends.high.item():.2f})" in warnings_of("confirmed/named")
    assert not warnings_of("today/run") and "audit passed" in ok("audit", "today/run")


def test_a_run_that_today_reads_alike_has_no_warning():
    stored_runs(3)
    assert not warnings_of("confirmed")
