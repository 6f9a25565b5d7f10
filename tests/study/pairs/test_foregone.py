"""A verdict needs a test that could have failed."""

import random
import re
from pathlib import Path

import pandas as pd
import pytest

from patchstudy import study
from support import events, refused, set_site, small_study, write

NOUNS = ["guard", "pilot", "poet", "dean", "boxer", "baker"]
SHARE = '[hypotheses.h]\ncontrast = "{}"\nestimate = "share_recovered"\nabove = 0.8\n'


def table(*tails, answers=("was", "the")):
    """Pairs that differ in one token, a noun."""
    rows = [
        (noun, f"c{number}", f"So the {{subject:{noun}}}{tail}", f"So the {{subject:owner}}{tail}", *answers)
        for noun in NOUNS
        for number, tail in enumerate(tails)
    ]
    return pd.DataFrame(rows, columns=["family", "construction", "base", "source", "base_answer", "source_answer"])


def gives_the_donors_scores(result):
    patched = result["patched_logp"].sel(kind="cross", direction="source_to_base")
    return bool(abs(patched - result["baseline_logp"].sel(condition="source")).max() < 1e-4)


def gated(model, pairs, more=""):
    Path("study").mkdir()
    pairs.to_csv("study/pairs.csv", index=False)
    write("study/study.toml", f"sites = []\n[gate]\nfraction = 0.01\n{more}")
    return study.dev_gate("run", study="study", model=model).path


@pytest.mark.parametrize(
    ("tail", "sites"),
    [
        (" paid the", ["end@7"]),
        (" paid the", ["subject@1", "end@5-7"]),
        (" paid the", ["subject@embedding"]),
        (" paid the", ["subject@2", "-2@2", "end@2"]),
        ("", ["end@3"]),
    ],
)
def test_sites_that_give_the_donors_answer_are_refused_with_nothing_spent(model, tail, sites):
    run = gated(model(), table(tail))
    flags = [word for site in sites for word in ("--site", site)]
    before = events(run)
    assert "cannot fail" in refused("confirm", "--run", run, *flags) and events(run) == before
    explored = study.explore(run, site=sites)["exploration"]
    assert gives_the_donors_scores(explored) and "simply gives the donor's answer" in explored.attrs["deviations"]


@pytest.mark.slow
def test_just_those_sites_are_foregone_at_which_a_swap_gives_the_donors_scores(model):
    rng, loaded, found = random.Random(0), study.load_model(model("gpt2")), []
    heads = range(loaded.checkpoint.heads)
    everywhere = [f"0-{loaded.checkpoint.blocks - 1}.{head}.{part}" for head in heads for part in "kv"]
    choices = [f"{region}@{layer}" for region in ("subject", "-2", "end") for layer in (1, 2)]
    cases = [[f"subject@{place}" for place in places] for places in (everywhere, everywhere[1:])]
    cases += [rng.sample(choices, 4) for _ in range(10)]
    for sites in cases:
        result = study.patch(loaded, table(" paid the")[:2], sites)
        found.append("donor's answer" in result.attrs["deviations"])
        assert found[-1] == gives_the_donors_scores(result), sites
    assert found[:2] == [True, False] and len({*found[2:]}) == 2


def test_answers_that_part_only_at_a_later_token_are_not_foregone(model):
    run = gated(model(), table("", answers=("had been", "had left")))
    assert "donor's answer" not in study.confirm(run, site="end@3").patching.attrs["deviations"]


def test_a_hypothesis_about_only_the_foregone_pairs_is_refused(model):
    run = gated(model(), table("", " paid the"), SHARE.format("c0"))
    assert "The hypothesis h is no test: in 3 of its 3 pairs" in refused("confirm", "--run", run, "--site", "end@3")
    assert "in 3 of 6 pairs a swap at end@3" in study.explore(run, site="end@3")["exploration"].attrs["deviations"]


def test_so_is_one_about_mostly_foregone_pairs(model):
    run = gated(
        model(), table("", "", " paid the").assign(base_answer=["was", "a", "was"] * 6), SHARE.format("overall")
    )
    assert "in 6 of its 9 pairs" in refused("confirm", "--run", run, "--site", "end@3")


def test_so_is_one_about_an_ablation_that_erases_the_difference_which_a_map_marks(model):
    run = gated(model(), table(" paid the"), SHARE.format("overall"))
    assert "erases every difference" in refused("confirm", "--run", run, "--site", "end@7", "--edit", "zero")
    assert (
        "erases every difference"
        in study.confirm(run, site="subject@embedding", edit="zero").patching.attrs["deviations"]
    )
    found = study.map_sites(run, region="end", edit="zero")["map"]
    assert found["foregone"].values.tolist() == [["open"] * 7 + ["erased"]]


def test_an_ablation_of_one_prompt_leaves_its_share_open(model):
    result = study.patch(model(), table(" paid the"), "subject@embedding", edit="zero", direction="source_to_base")
    assert "erases" not in result.attrs["deviations"]


def test_v4s_last_token_at_the_last_block_is_refused():
    set_site(small_study("study"), 5)
    write("study/study.toml", re.sub(r"(?m)^region = .*", 'region = "end"', Path("study/study.toml").read_text()))
    assert "cannot fail" in refused("register", "--study", "study", "--model", "rehearsal")
