"""A verdict, an interval and a methods section claim only what was shown."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from patchstudy import analysis, study
from patchstudy.analysis.figures import draw, forest
from patchstudy.analysis.pairs.shown import findings, map_findings
from patchstudy.analysis.reports import export
from patchstudy.analysis.stats import hypotheses, power
from patchstudy.analysis.stats.intervals import STUDENTISED, Rule, studentised_interval
from patchstudy.analysis.wording.phrases import amount
from patchstudy.study.pairs.kind import PAIRS, table_of
from support import (
    EQUAL_PAIRS,
    Page,
    events,
    load,
    ok,
    reference,
    refused,
    rows,
    set_site,
    small_study,
    stored_runs,
    tiny,
    write,
)

NOUNS = ["guard", "pilot", "poet", "dean", "boxer", "baker", "farmer", "sailor", "singer", "dancer"]
ATTRS = {"interval": STUDENTISED, "bootstrap_seed": 0, "bootstrap_replicates": 2_000}
HYPOTHESIS = '[hypotheses.h]\ncontrast = "{}"\ndirection = "positive"\nsmallest_effect = 0.2\n'
OVERALL = HYPOTHESIS.format("overall")


def table(ends=None):
    rows = [
        (
            noun,
            name,
            f"{{before:So}} the {{subject:{noun}}} {end}",
            f"{{before:So}} the {{subject:{noun}s}} {end}",
            "was",
            "the",
        )
        for noun in NOUNS
        for name, end in (ends or {"near": "by it"}).items()
    ]
    return pd.DataFrame(rows, columns=["family", "construction", "base", "source", "base_answer", "source_answer"])


def reversed_copy(pairs):
    swapped = {"base": "source", "source": "base", "base_answer": "source_answer", "source_answer": "base_answer"}
    return pairs.rename(columns=swapped).assign(family=pairs["family"] + " reversed")


def gated(model, name, pairs, site="subject@1", more=OVERALL):
    Path(name).mkdir()
    pairs.to_csv(f"{name}/pairs.csv", index=False)
    write(f"{name}/study.toml", f'sites = ["{site}"]\n[gate]\nfraction = 0.01\n{more}')
    return study.dev_gate(f"{name}/run", study=name, model=model)


def test_copies_under_new_names_change_neither_the_split_nor_the_verdict(model):
    once = study.confirm(gated(model(), "once", table())).patching
    run = study.confirm(gated(model(), "twice", pd.concat([table(), reversed_copy(table())])))
    twice = run.patching
    assert twice.sizes["pair"] == 2 * once.sizes["pair"] and twice["hypothesis_families"] == 5
    names = ["hypothesis_mean", "hypothesis_low", "hypothesis_high"]
    xr.testing.assert_allclose(twice[names], once[names], atol=1e-4)
    assert twice["verdict"] == once["verdict"] and "count as one" in twice.attrs["deviations"]
    assert "audit passed" in ok("audit", run.path)


def test_one_pair_and_its_reversal_get_no_interval(model):
    pairs = table().assign(split=["test"] + ["dev"] * 9)
    with pytest.raises(study.Refusal, match="share a pair count as one"):
        gated(model(), "study", pd.concat([pairs, reversed_copy(pairs[:1])]))


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7), st.booleans()), min_size=1, max_size=14))
def test_families_linked_by_any_chain_of_pairs_are_one_unit_on_one_side(links):
    rows = [
        {"family": f"f{family}", "base_answer": "a", "source_answer": "b"}
        | dict(zip(["base", "source"][:: -1 if is_reversed else 1], [f"One {pair}", f"Two {pair}"], strict=True))
        for family, pair, is_reversed in links
    ]
    design = PAIRS.parse(PAIRS.gather() | {"pairs.csv": table_of(rows)}, {})
    has = np.zeros((8, 8))
    has[*np.transpose(links)[:2]] = 1
    linked = np.linalg.matrix_power(has @ has.T, 8) > 0
    for one, other in ((one, other) for one, *_ in links for other, *_ in links):
        assert (design.units[f"f{one}"] == design.units[f"f{other}"]) == linked[one, other]
        assert design.sides[f"f{one}"] == design.sides[f"f{other}"] or not linked[one, other]


@pytest.fixture(scope="module")
def weighted(model, tmp_path_factory):
    """Eight contrasts, of which the last two have hypotheses."""
    more = "[contrasts]\nsum = { a = 1, b = 1 }\nless = { a = 1, b = -1 }\nmixed = { a = 0.5, b = 0.5, c = -1 }\n"
    more += (
        HYPOTHESIS.format("less") + HYPOTHESIS.format("mixed").replace(".h]", ".g]") + 'estimate = "cross_minus_random"'
    )
    pairs = table({"a": "by it", "b": "that it saw", "c": "of ours", "d": "here"})
    run = gated(model(), tmp_path_factory.mktemp("weighted") / "study", pairs, more=more)
    return study.confirm(study.map_sites(run))


def test_a_contrast_has_the_weights_that_were_written_and_shows_them(weighted):
    found = weighted.patching
    cells = analysis.tidy(found, "log_odds").query("kind == 'cross'").pivot_table("log_odds", "family", "construction")
    cross = found.sel(estimate="cross")
    for name, expected in {"less": cells.a - cells.b, "sum": cells.a + cells.b}.items():
        assert cross["effect_mean"].loc[name] == pytest.approx(expected.mean())
    assert cross["interchange_accuracy"].loc["sum"] == pytest.approx(
        cross["interchange_accuracy"].loc[["a", "b"]].mean()
    )
    assert "+0.5 a, +0.5 b, −1 c" in ok("confirm", "--run", weighted.path)


def test_a_forest_gives_each_contrasts_weights(weighted):
    [axis] = forest(weighted.patching).axes
    ticks = " ".join(" ".join(label.get_text() for label in axis.get_yticklabels()).split())
    assert "less +1 a −1 b" in ticks and "mixed" in ticks


def test_a_map_marks_what_is_foregone_and_headlines_another_cell(weighted):
    found = weighted["map"]
    changes = abs(found["log_odds"]).max(["pair", "direction"])
    assert ((found["foregone"] == "idle") == (changes < 1e-4)).all() and (found["foregone"] == "idle").sum() == 8 + 1
    assert found["foregone"].sel(region="end", layer=7) == "donor's answer"
    swapped = found["log_odds"].sel(region="end", layer=7)
    assert abs(swapped - found["margin"].sum("condition")).max() < 1e-4
    finding = map_findings.patch_map(found)
    assert "the 14 of 24 sites" in finding.sentences[0] and "block 7" not in finding.sentences[0]
    assert sorted(text.get_text() for text in draw(finding.plot).axes[0].texts) == ["=", *"×" * 9]


def test_the_methods_open_once_and_tell_what_was_searched(weighted):
    files = export.files(weighted, "svg", (3.25, 6.75), [], [], False)
    methods = next(data for name, data in files if name == "methods.md").decode()
    assert methods.count("We ran “") == 1 and methods.count("An answer scores as") == 1
    assert "at 24 sites" in methods and "studentised bootstrap" in methods and "scaled" not in methods


@pytest.mark.parametrize(("site", "why"), [("before@2", "do not differ"), ("subject@7.mlp", "no later block")])
def test_an_idle_site_is_refused_with_nothing_spent(model, site, why):
    run = gated(model(), "study", table(), site)
    assert why in refused("confirm", "--run", run.path) and len(events(run.path, "started")) == 1
    assert why in refused("register", "--study", "study", "--model", model())
    assert "10 of 10 pairs the sites are idle" in study.patch(model(), table(), site).attrs["deviations"]


def test_a_hypothesis_about_a_construction_in_which_the_site_is_idle_is_refused(model):
    late = table().assign(construction="late", base="{subject:So} " + table()["family"])
    pairs = pd.concat([table(), late.assign(source=late["base"] + "s")])
    run = gated(model(), "study", pairs, more=HYPOTHESIS.format("late"))
    assert "the sites are idle in late" in refused("confirm", "--run", run.path)


def test_v4s_last_block_is_idle_too():
    set_site(small_study("late"), 5)
    assert "first@5 is idle" in refused("register", "--study", "late", "--model", "rehearsal")


def test_a_subspace_that_outdoes_the_whole_state_in_one_construction_is_named(tmp_path):
    _, text = tiny.planted(tmp_path / "planted")
    found = study.patch(tmp_path / "planted", write("pairs.csv", text), "subject@0", subspace="mean")
    assert not findings.patching(found).warnings
    # More in one construction and as much less in the other, so that the pooled effect stays as it was.
    shift = xr.where(found["construction"] == "near", 1, -1) * (found["kind"] == "cross")
    planted = found.assign(log_odds=found["log_odds"] + shift)
    [warning] = findings.patching(planted.assign(analysis.contrasts(planted))).warnings
    assert "more than the whole state does in “near”" in warning and "far" not in warning and "overall" not in warning


def test_the_interval_is_the_wider_of_t_and_a_plainly_written_bootstrap():
    values = np.random.default_rng(1).exponential(size=12)
    low, high = studentised_interval(values, 0.95, 0, 10_000)
    t_low, t_high = stats.t.interval(0.95, 11, values.mean(), stats.sem(values))
    assert low == pytest.approx(t_low) and high > t_high + 0.05  # so each gives one end
    assert (low, high) == pytest.approx(reference.studentised_interval(values))


@given(st.lists(st.sampled_from([-3.0, 0.0, 0.1, 250.0]), min_size=2, max_size=8))
def test_an_interval_is_finite_holds_the_mean_and_turns_with_the_values(values):
    low, high = studentised_interval(np.array([values, np.negative(values)]), 0.95, 0, 1_000)
    assert np.isfinite([low, high]).all() and low[0] - 1e-9 <= np.mean(values) <= high[0] + 1e-9
    np.testing.assert_allclose(low[0], -high[1], atol=1e-6)


def test_skewed_effects_are_covered_and_seldom_supported():
    values = 1 - np.random.default_rng(0).exponential(size=(1_500, 3, 12))
    low, high = Rule.of(ATTRS).of_mean(values[:, 0])
    assert np.mean((low < 0) & (high > 0)) >= 0.93
    wrong, wrong_by_t = ((hypotheses.interval(values, 3, attrs)[0] > 0).any(axis=1).mean() for attrs in (ATTRS, {}))
    assert wrong <= 0.065 < 0.13 < wrong_by_t


def test_a_share_that_every_family_reaches_still_has_an_interval():
    low, high = Rule.of(ATTRS).of_share(np.ones((1, 12)))
    assert low == pytest.approx(12 / (12 + stats.t.ppf(0.975, 11) ** 2)) and high == pytest.approx(1)


def test_power_is_that_of_the_interval_that_pairs_use():
    needed = power.families_needed(1, 1.5, studentised=True)
    values = np.random.default_rng(5).normal(1.5, 1, (2_000, needed))
    found = [(Rule.of(ATTRS).of_mean(values[:, :size])[0] > 0).mean() for size in (needed - 1, needed)]
    assert found[0] < 0.8 <= found[1] and needed > power.families_needed(1, 1.5)


def test_a_run_of_format_2_keeps_its_weights_and_its_test_and_gets_todays_reading():
    stored_runs("2-rules")
    ok("confirm", "--run", "gated/weights", "--disclose", "an upgrade")
    then, now = (load(f"{place}/weights", "confirmation") for place in ("confirmed", "gated"))
    numbers = [name for name, values in then.data_vars.items() if values.dtype.kind == "f"]
    xr.testing.assert_allclose(now[numbers], then[numbers], atol=1e-4, rtol=1e-3)
    assert now["verdict"].equals(then["verdict"]) and set(now.variables) == set(then.variables)
    assert then["contrast_weight"].sel(contrast="difference").values.tolist() == [0.5, -0.5]
    today = study.confirm(study.dev_gate("today/a", study="weights", model="rehearsal")).patching
    whole = today.sel(contrast="difference", estimate="cross")
    assert today["families"].loc["overall"] == then["families"].loc["overall"] - 1
    for place in ("confirmed", "gated"):
        assert "audit passed" in ok("audit", f"{place}/weights")
    said = Page("confirmed/weights").first
    assert f"By today's rules the contrast difference is {amount(whole, first=True)}" in said


@pytest.mark.parametrize("count", [1, 3, 10])
def test_the_size_that_power_gives_reaches_its_power_with_the_studys_correction(count):
    said = str(study.power(values=[-1, 0, 1], effect=0.9, hypotheses=count))
    families = int(re.search(r"pilot: (\d+) for", said)[1])
    values = np.random.default_rng(count).normal(0.9, 1, (2_000, families))
    low, _ = hypotheses.interval(values, count, ATTRS)
    assert 0.78 < np.mean(low > 0) < 0.86 and hypotheses.percent(count) in said


def test_power_takes_its_correction_from_the_pilots_study(paired):
    said = ok("power", paired, "--effect", 1)
    assert "97.5% interval" in said and "the pilot's 2 hypotheses" in said
    assert (
        said
        == ok("power", paired, "--effect", 1, "--hypotheses", 2)
        != ok("power", paired, "--effect", 1, "--hypotheses", 1)
    )


def test_power_leads_with_the_pilots_own_hypotheses(paired):
    values = load(paired, "confirmation")["family_effect"].sel(contrast="overall", estimate="cross")
    _, first, second, *_ = ok("power", paired, "--effect", 1).splitlines()
    assert "“moves”" in first and first.endswith(f"SD of {values.std(ddof=1).item():.3g}") and "“alike”" in second


def test_a_preregistration_says_on_which_prompts_a_hypothesis_is_judged(model):
    hypothesis = study.Hypothesis(estimate="cross_minus_random", condition="base", direction="positive")
    mine = study.Study(pairs=rows(EQUAL_PAIRS), sites=["subject@2"], hypotheses={"one": hypothesis})
    document = (study.register("run", study=mine, model=str(model())).path / "preregistration.md").read_text()
    assert "The effect beyond its random control for the base prompts will be positive." in document
    assert "“one” is judged on the base prompts alone" in document
