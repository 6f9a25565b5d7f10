"""How often each 95% interval holds the true mean, and how often each verdict is given, in simulated studies."""

import numpy as np
import xarray as xr

from patchstudy.analysis import bootstrap, hypotheses, supplementary

STUDIES, AT_ONCE = 10_000, 250
SIZES, HYPOTHESES = (6, 12, 48), 3


def coverage() -> None:
    rng = np.random.default_rng(0)
    print("| families | percentile bootstrap | t interval |\n|--:|--:|--:|")
    for size in (6, 12, 24):
        held = np.zeros(2)
        for _ in range(STUDIES // AT_ONCE):
            values = xr.DataArray(rng.normal(size=(AT_ONCE, size)), dims=("study", "family"))
            found = bootstrap(values).merge(supplementary(values))
            held += [((found[f"{kind}low"] <= 0) & (found[f"{kind}high"] >= 0)).sum().item() for kind in ("", "t_")]
        print(f"| {size} | {held[0] / STUDIES:.1%} | {held[1] / STUDIES:.1%} |")


def verdicts() -> None:
    rng = np.random.default_rng(0)
    # What is counted, the family values, the smallest effect of interest or 0, and whether any hypothesis counts.
    cases = [
        ("no effect: any is *supported*", rng.standard_normal, 0, hypotheses.SUPPORTED, True),
        ("the same, with heavy tails (t, 3 df)", lambda s: rng.standard_t(3, s), 0, hypotheses.SUPPORTED, True),
        (
            "the same, skewed right (exponential)",
            lambda s: rng.exponential(1, s) - 1,
            0,
            hypotheses.SUPPORTED,
            True,
        ),
        ("the same, skewed left", lambda s: 1 - rng.exponential(1, s), 0, hypotheses.SUPPORTED, True),
        (
            "the smallest effect, 1 SD: any is *equivalent*",
            lambda s: rng.normal(1, 1, s),
            1,
            hypotheses.EQUIVALENT,
            True,
        ),
        ("+1 SD: it is *supported*", lambda s: rng.normal(1, 1, s), 0, hypotheses.SUPPORTED, False),
        ("+2 SD: it is *supported*", lambda s: rng.normal(2, 1, s), 0, hypotheses.SUPPORTED, False),
        ("−2 SD: it is *contradicted*", lambda s: rng.normal(-2, 1, s), 0, hypotheses.CONTRADICTED, False),
        ("no effect, smallest effect 2 SD: it is *equivalent*", rng.standard_normal, 2, hypotheses.EQUIVALENT, False),
    ]
    print(f"| truth, and verdict | {' | '.join(f'{size} families' for size in SIZES)} |\n|---|--:|--:|--:|")
    for name, draw, smallest, verdict, is_any in cases:
        shares = []
        for size in SIZES:
            low, high = hypotheses.t_interval(draw((2 * STUDIES, HYPOTHESES, size)), HYPOTHESES)
            given = np.vectorize(hypotheses.verdict, [object])(low, high, "positive", smallest) == verdict
            shares.append(f"{(given.any(axis=1) if is_any else given[:, 0]).mean():.1%}")
        print(f"| {name} | {' | '.join(shares)} |")


if __name__ == "__main__":
    coverage()
    print()
    verdicts()
