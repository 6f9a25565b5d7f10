"""How often each 95% interval holds the true value, and how often each verdict is given, in simulated studies."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import xarray as xr

from patchstudy.analysis import bootstrap
from patchstudy.analysis.stats import hypotheses, power
from patchstudy.analysis.stats.intervals import Rule, t_interval
from patchstudy.study.pairs import kind as pairs
from patchstudy.study.surprisal import kind as surprisal
from patchstudy.study.v4 import kind as v4

STUDIES, AT_ONCE = 10_000, 250
SIZES, HYPOTHESES = (6, 12, 24, 48), 3
# Each kind of study's rule, as its own design gives it.
PAIRS = pairs.PAIRS.built_in().interval_rule
SURPRISAL = surprisal.of_sentences(["Any text."], {}).interval_rule
_V4 = v4.V4.built_in()
CHANGED_V4 = replace(_V4, study=_V4.study.model_copy(update={"name": "Another study"})).interval_rule
Draw = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
SHAPES: dict[str, Draw] = {  # each with a mean of 0
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "heavy tails (t, 3 df)": lambda rng, shape: rng.standard_t(3, shape),
    "skewed right (exponential)": lambda rng, shape: rng.exponential(1, shape) - 1,
    "skewed left": lambda rng, shape: 1 - rng.exponential(1, shape),
}


def table(title: str, rows: dict[str, Callable[[np.random.Generator, int], float]]) -> None:
    print(f"\n| {title} | {' | '.join(f'{size} families' for size in SIZES)} |\n|---|{'--:|' * len(SIZES)}")
    for name, share in rows.items():
        print(f"| {name} | {' | '.join(f'{share(np.random.default_rng(size), size):.1%}' for size in SIZES)} |")


def holds(ends: tuple[np.ndarray, np.ndarray], truth: float = 0) -> float:
    return float(np.mean((ends[0] <= truth) & (truth <= ends[1])))


def percentile_coverage(rng: np.random.Generator, size: int) -> float:
    held = []
    for _ in range(STUDIES // AT_ONCE):
        found = bootstrap(xr.DataArray(rng.normal(size=(AT_ONCE, size)), dims=("study", "family")))
        held.append(holds((found["low"].values, found["high"].values)))
    return float(np.mean(held))


def coverage(draw: Draw, rule: Rule = PAIRS) -> Callable[[np.random.Generator, int], float]:
    return lambda rng, size: holds(rule.of_mean(draw(rng, (STUDIES, size))))


def share_recovered_coverage(rng: np.random.Generator, size: int) -> float:
    """Whole prompts give 8 nats, with an SD of 2, and a patch gives half of that, with skewed noise."""
    held = []
    for _ in range(STUDIES // 5):
        wholes = rng.normal(8, 2, size)
        effects = wholes / 2 + SHAPES["skewed left"](rng, (1, size))
        held.append(holds(PAIRS.of_ratio(effects, wholes), 0.5))
    return float(np.mean(held))


def accuracy_coverage(rng: np.random.Generator, size: int) -> float:
    """Eight patches to a family, whose chances vary about 0.9."""
    return holds(PAIRS.of_share(rng.binomial(8, rng.beta(2.7, 0.3, (STUDIES, size))) / 8), 0.9)


def coverage_of_items(rule: Rule, chance: float) -> Callable[[np.random.Generator, int], float]:
    """Of an accuracy over items that are each right or wrong."""
    return lambda rng, size: holds(rule.of_share(rng.binomial(1, chance, (STUDIES, size)).astype(float)), chance)


def verdicts(
    draw: Draw, verdict: str, rule: Rule = PAIRS, mean: float = 0, smallest: float = 0, is_any: bool = True
) -> Callable[[np.random.Generator, int], float]:
    """How often any of a study's hypotheses gets this verdict, or else its first one. Each predicts a rise."""

    def share(rng: np.random.Generator, size: int) -> float:
        values = mean + draw(rng, (STUDIES, HYPOTHESES if is_any else 1, size))
        low, high = hypotheses.interval(values, HYPOTHESES, rule.attrs)
        given = np.vectorize(hypotheses.verdict, [object])(low, high, "positive", smallest) == verdict
        return float(given.any(axis=1).mean())

    return share


if __name__ == "__main__":
    normal, supported = SHAPES["normal"], hypotheses.SUPPORTED
    others = {"share recovered": share_recovered_coverage, "interchange accuracy": accuracy_coverage}
    table("pairs: coverage", {name: coverage(draw) for name, draw in SHAPES.items()} | others)
    table("pairs: a false *supported*", {name: verdicts(draw, supported) for name, draw in SHAPES.items()})
    table(
        "pairs: truth, and verdict",
        {
            "the smallest effect, 1 SD: any is *equivalent*": verdicts(
                normal, hypotheses.EQUIVALENT, mean=1, smallest=1
            ),
            "+1 SD: it is *supported*": verdicts(normal, supported, mean=1, is_any=False),
            "+2 SD: it is *supported*": verdicts(normal, supported, mean=2, is_any=False),
            "no effect, smallest effect 2 SD: it is *equivalent*": verdicts(
                normal, hypotheses.EQUIVALENT, smallest=2, is_any=False
            ),
            "+1 SD, as `power` has it": lambda _, size: power.chance(1, size, hypotheses.level(HYPOTHESES), True),
        },
    )
    table(
        "V4",
        {
            "coverage of the percentile bootstrap, normal": percentile_coverage,
            "coverage of the t interval, normal": lambda rng, size: holds(
                t_interval(normal(rng, (STUDIES, size)), 0.95)
            ),
        },
    )
    table(
        "a changed V4",
        {f"coverage, {name}": coverage(draw, CHANGED_V4) for name, draw in SHAPES.items()}
        | {f"a false *supported*, {name}": verdicts(draw, supported, CHANGED_V4) for name, draw in SHAPES.items()},
    )
    accuracies = {
        f"{whose}, near {chance}": coverage_of_items(rule, chance)
        for chance in (0.7, 0.95)
        for whose, rule in (("accuracy", SURPRISAL), ("the same by the pairs' rule", PAIRS))
    }
    table(
        "surprisal: coverage",
        {f"cost, {name}": coverage(draw, SURPRISAL) for name, draw in SHAPES.items()} | accuracies,
    )
