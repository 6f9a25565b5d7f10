"""One rule gives the intervals of minimal pairs and of surprisal, and a public function gives them too."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats

from patchstudy import analysis, study
from patchstudy.analysis.results import result_type
from support import PAIRS, load, write


def test_the_public_interval_is_the_reports_also_where_families_lack_a_contrast(paired):
    found = load(paired, "confirmation")
    found["family_effect"].loc[{"contrast": "long", "family_name": found["family_name"][0]}] = np.nan
    ends = analysis.interval(found["family_effect"])
    whole = found["contrast"] != "long"
    for end in ("mean", "low", "high"):
        xr.testing.assert_allclose(ends[end].sel(contrast=whole), found[f"effect_{end}"].sel(contrast=whole))
    rest = analysis.interval(found["family_effect"].sel(contrast="long").dropna("family_name"))
    xr.testing.assert_allclose(ends.sel(contrast="long"), rest)


def test_surprisals_costs_are_no_narrower_than_a_t_interval(model):
    run = study.run_surprisal("run", model=model(), items=write("items.csv", PAIRS), patch=1)
    found = run["surprisal"].sel(construction="NPZ", offset=0)
    costs = found["cost"].dropna("item")
    low, high = stats.ttest_1samp(costs, 0).confidence_interval()
    assert found["cost_low"] <= low + 1e-9 and found["cost_high"] >= high - 1e-9
    assert found["cost_low"].item() == pytest.approx(analysis.interval(costs)["low"].item())
    patches = run["patches"].sel(construction="NPZ", estimate="cross")
    xr.testing.assert_allclose(patches["effect_high"], analysis.interval(patches["item_effect"])["high"])


def test_an_accuracy_of_ten_in_ten_has_wilsons_interval(model):
    pairs = "".join(f"The {word} left.,The {word} zzqx qqzz xxqz left.\n" for word in "abcdefghij")
    run = study.run_surprisal("run", model=model(), items=write("items.csv", f"good_sentence,bad_sentence\n{pairs}"))
    found = run["surprisal"]
    assert found["accuracy_mean"] == 1 and found["accuracy_low"] == pytest.approx(
        10 / (10 + stats.t.ppf(0.975, 9) ** 2)
    )


def test_v4s_finding_has_every_contrast_in_the_studys_order_whichever_is_largest(confirmed):
    found = load(confirmed, "confirmation")
    found["effect_mean"][0] = found["effect_mean"][0].values[::-1].copy()
    sentence = result_type(found).finding(found).sentences[0]
    places = [sentence.index(f"{name} was") for name in found["contrast"].values]
    assert places == sorted(places) and "largest" not in sentence
