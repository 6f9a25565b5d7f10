"""An example of a new outcome, held to plain hooks."""

import numpy as np
import pandas as pd
import pytest

from patchstudy import analysis, study
from patchstudy.analysis.pairs import findings, outcomes, verify
from support import MINIMAL_PAIRS, append, ok, pairs_study, reference, rows

ROWS = [row | {"by_probability": "yes"} for row in rows(MINIMAL_PAIRS)]
SITE = ("subject", 2, "residual", 0)
# For each direction: the donor, the recipient, and the place of the donor's answer in `reference.pair_cell`.
DIRECTIONS = {"source_to_base": ("source", "base", 1), "base_to_source": ("base", "source", 0)}


@pytest.fixture(autouse=True)
def with_its_row(monkeypatch):
    probability = outcomes.Outcome(
        name="probability_change",
        long_name="change in the probability of the donor's answer",
        units="probability",
        quantity="probability",
        formula="p(donor's answer)",
        columns=("base_answer", "source_answer", "by_probability"),
        value=lambda logp, donor, recipient: np.exp(logp[donor]),
    )
    monkeypatch.setattr(outcomes, "OUTCOMES", [*outcomes.OUTCOMES, probability])


def close_to(expected):
    """Relative, since a model with random weights gives every answer a tiny probability."""
    return pytest.approx(expected, rel=1e-2, abs=1e-4 * np.abs(expected).max())


def by_hooks(hooked, table, numbers):
    """A row for each pair and direction: what the patch, and the donor's whole prompt, add to p(donor's answer)."""
    found = []
    for number in numbers:
        cell = reference.pair_cell(hooked, table[number], [SITE])
        for direction, (donor, recipient, answer) in DIRECTIONS.items():
            before = np.exp(cell[recipient][answer])
            effect = np.exp(cell[direction, "cross"][answer]) - before
            found.append((table[number]["family"], effect, np.exp(cell[donor][answer]) - before))
    return pd.DataFrame(found, columns=["family", "effect", "whole"])


def assert_agrees(change, overall, expected):
    """`change` is by pair and direction, and `overall` is its overall contrast."""
    assert change.values.ravel() == close_to(expected["effect"].values)
    by_family = expected.groupby("family").mean()
    low, high = reference.studentised_interval(by_family["effect"].values)
    ours = [overall[name].item() for name in ("effect_mean", "effect_low", "effect_high")]
    assert ours == close_to([by_family["effect"].mean(), low, high])
    whole = by_family["whole"].mean()
    share = by_family["effect"].mean() / whole if whole > 0 else np.nan
    assert overall["share_recovered"].item() == pytest.approx(share, rel=1e-2, nan_ok=True)
    assert overall["interchange_accuracy"].isnull()
    assert change.attrs == {"long_name": "change in the probability of the donor's answer", "units": "probability"}
    assert overall["effect_mean"].attrs["units"] == "probability"


def test_a_patch_gives_the_new_outcome_and_the_audit_recomputes_it(model):
    hooked = reference.Hooked(model())
    # Answers are swapped where need be, so that the donor's whole prompt helps, and the effect is a share of that.
    table = []
    for row in ROWS:
        swapped = row | {"base_answer": row["source_answer"], "source_answer": row["base_answer"]}
        table.append(row if by_hooks(hooked, [row], [0])["whole"].mean() > 0 else swapped)
    found = study.patch(model(), table, reference.site_name(*SITE))
    overall = found.sel(contrast="overall", estimate="cross")
    assert "log_odds" not in found and overall["share_recovered"].notnull()
    assert_agrees(found["probability_change"].sel(kind="cross"), overall, by_hooks(hooked, table, range(len(table))))
    assert analysis.contrasts(found)["effect_low"].equals(found["effect_low"])

    said = " ".join(findings.patching(found).sentences)
    assert "probability (95% interval" in said and "nats" not in said

    assert not verify.patching(found)
    wrong = found.assign(probability_change=found["probability_change"] + 1e-6)
    assert any("probability_change differs" in problem for problem in verify.patching(wrong))


@pytest.mark.slow
def test_a_map_gives_the_new_outcome(model):
    run = study.dev_gate(model=model(), study=pairs_study(table=pd.DataFrame(ROWS).to_csv(index=False)))
    found = study.map_sites(run, region="subject")["map"].sel(region="subject", layer=2)
    expected = by_hooks(reference.Hooked(model()), ROWS, found["pair"].values)
    assert_agrees(found["probability_change"], found.sel(contrast="overall", estimate="cross"), expected)
    assert "audit passed" in ok("audit", run.path)


@pytest.mark.slow
def test_a_subspaces_controls_give_the_new_outcome(model):
    """At full rank every subspace is the whole state, so plain hooks need no basis."""
    hooked, table = reference.Hooked(model()), ROWS[::2]
    folder = pairs_study(table=pd.DataFrame(table).to_csv(index=False))
    append(f"{folder}/study.toml", '[subspace]\nmethod = "das"\nsteps = 2\nrank = 32\n')
    run = study.explore(study.dev_gate(model=model(), study=folder), site=reference.site_name(*SITE))
    found, numbers = run.patching, run.patching["pair"].values
    assert found["whole_probability_change"].values.ravel() == close_to(
        by_hooks(hooked, table, numbers)["effect"].values
    )
    base, source = (hooked.tokenizer.decode([token]).strip() for token in run["subspace"]["arbitrary_token"].values)
    arbitrary = [row | {"base_answer": base, "source_answer": source} for row in table]
    expected = by_hooks(hooked, arbitrary, numbers)["effect"].values
    assert found["arbitrary_probability_change"].values.ravel() == close_to(expected)


def test_a_table_that_does_not_ask_for_it_keeps_log_odds(model):
    found = study.patch(model(), rows(MINIMAL_PAIRS)[:2], reference.site_name(*SITE))
    assert "log_odds" in found and "probability_change" not in found
