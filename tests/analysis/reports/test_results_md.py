"""Every number in results.md, read back against the Datasets."""

import re
from datetime import date
from pathlib import Path

import numpy as np

from support import events, load, ok

NUMBER = re.compile(r"[-−]?\d+(?:\.\d+)?(?:e[-+]\d+)?%?")
ENDS = ("mean", "low", "high")


def read_back(run, expected):
    """Each block that has a digit must open as one of `expected` does, and hold just its numbers."""
    text = Path("out/results.md").read_text().replace(load(run, "confirmation").attrs["model"].replace("_", r"\_"), "M")
    text = text.replace(load(run, "confirmation").attrs["model"], "M").replace("V4", "V")
    text = re.sub(r"(?<=\d)-(?=\d)", " ", text)  # a date
    text = text.replace("+1 short, −1 long", "weights")
    blocks = [block.strip() for block in text.split("\n\n") if re.search(r"\d", block)]
    assert len(blocks) == len(expected), blocks
    for block, (opening, values) in zip(blocks, expected, strict=True):
        printed = NUMBER.findall(block)
        assert block.startswith(opening) and len(printed) == len(values), (block, values)
        for word, value in zip(printed, values, strict=True):
            digits, _, exponent = word.rstrip("%").replace("−", "-").partition("e")
            unit = 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))
            value = float(value) * (100 if word.endswith("%") else 1)
            assert abs(float(f"{digits}e{exponent or 0}") - value) <= unit / 2 + 1e-12, (word, value, block)


def cells(dataset, names, *dims):
    """Row by row, without the cells that are empty."""
    values = dataset[[*names]].to_dataarray("column").transpose(*dims, "column").values.astype(float).ravel()
    return values[~np.isnan(values)].tolist()


def effect(dataset, *dims):
    return cells(dataset, [f"effect_{end}" for end in ENDS], *dims)


def first_effect(dataset):
    mean, low, high = effect(dataset)
    return [mean, 0.95, low, high]


def test_v4(confirmed):
    ok("export", confirmed, "--out", "out")
    found, gate = load(confirmed, "confirmation"), load(confirmed, "development").isel(model=0)
    layer, cross = found.attrs["layer"], found.sel(estimate="cross")
    contrasts = [*first_effect(cross.isel(contrast=0)), *effect(cross.isel(contrast=slice(1, None)), "contrast")]
    odds, patched = (found[f"{name}_logp"].diff("candidate").squeeze("candidate") for name in ("baseline", "patched"))
    before = odds.sel(condition=["gap", "clean"]).rename(condition="direction").drop_vars("direction")
    flips = (np.sign(patched) != np.sign(before)).sum(["family", "construction", "question", "reversal"])
    right, mass = -odds * found["answer_sign"] > 0, np.exp(gate["baseline_logp"]).sum("candidate")
    controls = [end(found["effect_mean"].sel(estimate=name)) for name in ("lexical", "random") for end in (min, max)]
    of_controls = found["effect_mean"].sel(estimate=["lexical", "random"])
    table = [
        number
        for name in found["contrast"].values
        for number in (*effect(cross.sel(contrast=name)), *of_controls.sel(contrast=name).values)
    ]
    counts = [number for count in gate["families_correct"].values.ravel() for number in (count, 6)]
    expected = [
        ("Over 6 held-out", [6, 0.95]),
        ("| name", table),
        ("With the clean", [layer, 6, *contrasts, *controls]),
        ("> With 6 families", [found.sizes["family"]]),
        ("## Confirmation", [layer]),
        ("6 families", [6, odds.size, patched.size]),
        ("Contrasts in nats", [0.95]),
        ("| contrast", effect(found, "contrast", "estimate")),
        ("Each contrast's weights", [1]),
        ("| contrast", found["contrast_weight"].transpose("contrast", "question", "construction").values.ravel()),
        ("Preferred-answer", [patched.size / flips.size]),
        ("| kind", flips.transpose("kind", "direction").values.ravel()),
        ("Baseline accuracy", [right.sel(condition=name).mean() for name in ("clean", "gap")]),
        ("M passed the gate", [gate["families_required"], gate.sizes["family"]]),
        ("It answered", [(gate["margin"] > 0).mean()]),
        ("Gate PASSED", [gate["margin"].size, gate["families_required"]]),
        ("| construction", counts),
        ("100% of prompts", [(gate["margin"] > 0).mean(), mass.median(), mass.min()]),
    ]
    read_back(confirmed, expected)


def test_pairs(paired):
    ok("export", paired, "--out", "out")
    found, gate = load(paired, "confirmation"), load(paired, "development").isel(model=0)
    mapped = load(paired, "map").sel(estimate="cross", contrast="overall")
    overall, sites, dims = found.sel(contrast="overall"), [2, 4.1], ("contrast", "estimate")
    cross, day = overall.sel(estimate="cross"), date.fromisoformat(events(paired, "registered")[0]["time"][:10])
    share = [cross["share_recovered"]] * bool(cross["share_recovered"] >= 0 and cross["share_recovered_low"].notnull())
    finding = [*sites, *first_effect(cross), cross["families"], *share, *effect(overall.sel(estimate="random"))]
    verdicts = cells(found, [f"hypothesis_{end}" for end in ENDS], "hypothesis")
    judged = ["smallest_effect", "hypothesis_families", *(f"hypothesis_{end}" for end in ENDS)]
    mass, right = np.exp(gate["baseline_logp"]).sum("candidate"), (gate["margin"] > 0).mean("pair")
    size = abs(mapped["effect_mean"]).where(mapped["layer"] < 7)  # the last block is foregone
    top, columns = [], [*(f"effect_{end}" for end in ENDS), "share_recovered", "interchange_accuracy"]
    for region in mapped["region"].values:
        for layer in np.argsort(-size.sel(region=region).values, kind="stable")[:3]:
            top += [layer, *cells(mapped.sel(region=region, layer=layer), columns)]
    best = mapped.isel(size.argmax(...))

    def sizes(dataset):
        return [dataset.sizes["pair"], len({*dataset["family"].values})]

    def measure(name, estimates):
        return cells(found.sel(estimate=estimates), [name, f"{name}_low", f"{name}_high"], *dims)

    expected = [
        ("Minimal pairs on M", [found.attrs["gate_fraction"], day.year, day.month, day.day]),
        ("Over", [cross["families"], 0.975, 2]),
        ("| hypothesis", [*sites, 0, *verdicts[:3], *sites, 0, *verdicts[3:], 500]),
        ("Patching", finding),
        ("> With", [cross["families"]]),
        ("## Confirmation", sites),
        ("> Deviations", [found.attrs["gate_fraction"], 0.75, size.size, day.year, day.month, day.day]),
        ("Hypotheses", [1 - 0.05 / 2]),
        ("| hypothesis", cells(found, judged, "hypothesis")),
        ("", sizes(found)),
        ("Effects in nats", [0.95]),
        ("| contrast", cells(found, ["families", *(f"effect_{end}" for end in ENDS)], *dims)),
        ("| contrast", measure("share_recovered", ["cross", "random"])),
        ("| contrast", measure("interchange_accuracy", ["cross", "identity", "random"])),
        ("> Deviations", [found.attrs["gate_fraction"], 0.75]),
        ("M passed the gate", [(gate["margin"] > 0).sum(), gate["margin"].size]),
        ("| construction", cells(gate, ["prompts", "prompts_correct", "prompts_required"], "stratum")),
        ("", [*right.values, mass.median()]),
        ("> Deviations", [found.attrs["gate_fraction"], 0.75]),
        ("Of ", [size.count(), size.size, best["layer"], *first_effect(best)]),
        ("", sizes(mapped)),
        ("Each region's", [0.95]),
        ("| site", top),
    ]
    read_back(paired, [(opening, values) for opening, values in expected if len(values)])
