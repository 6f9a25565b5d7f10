"""A read at named sites, and a map of one, in words and tables. With `full` false, only what suits a terminal."""

from __future__ import annotations

from collections.abc import Iterator

import xarray as xr

from ... import stamps, subspaces
from ...spec.reads import DIRECT, LENS
from ...spec.tests import Read
from ...stats.intervals import Rule
from ...stored import has_means_by_token, sweep_of
from ...wording.parts import Finding, Methods, Part, Plot, Table, map_size, methods_opening, numerical_checks
from ...wording.phrases import PEAK, amount, first_few, in_words, peak, region_in_words, site_name
from .. import words
from ..effects import OVERALL
from ..tasks import FACT, task_of
from .measures import BOTH, SUMMARY, test_of

_HEADINGS = dict(zip(SUMMARY, ("mean", "low", "high"), strict=True))
_MOST_SITES, _MOST_ROWS, _MOST_PATTERNS = 12, 2_000, 4
LIMITS = (
    "A read shows what is there, and not what the answer depends on. Attention may carry nothing, the lens takes a "
    "state for what the last block would hold, and a direct attribution leaves out what passes through later blocks."
)


def subject(test: Read, *sites: str) -> str:
    """What is read, as in "the attention of head 9.9 at “end” to “object”". The sites are by default its own."""
    keys = f" to {region_in_words(test.keys)}" if test.keys else ""
    given = f", given {words.background(test.setting)}," if test.given else ""
    return f"the {test.read.noun} of {in_words(*(sites or test.sites))}{keys}{given}"


def method(test: Read, has_means_by_token: bool) -> str:
    """How a read is defined, with any given edits."""
    given = [f"In force as it is read: {test.setting.background}."] if test.given else []
    meanings = dict.fromkeys(words.edit(each, has_means_by_token) for each in test.given)
    if test.keys:
        given.insert(0, f"The keys are {region_in_words(test.keys)}.")
    meaning = "each head's whole attention pattern" if test.keeps_patterns else test.read.meaning
    return " ".join([f"The read is {meaning}.", *given, *(f"That is {each}." for each in meanings)])


def overall(result: xr.Dataset) -> xr.Dataset:
    """Its means over all the prompts that were read."""
    return result[list(SUMMARY)].sel(contrast=OVERALL, drop=True).isel(read_in=0, drop=True)


def sentence(name: str, result: xr.Dataset) -> str:
    """A read's overall mean. `name` is its test's."""
    what, count = subject(test_of(result)), result["families"].sel(contrast=OVERALL).item()
    opening = f"In “{name}”, {what}" if name else what[0].upper() + what[1:]
    if test_of(result).keeps_patterns:
        return f"{opening} is kept whole, for each prompt of {count} families."
    return f"{opening} was {amount(overall(result), 'read', first=True)}, over {count} families."


def tested(result: xr.Dataset, full: bool) -> Iterator[Part]:
    """A read at named sites: its means by condition and contrast and, in full, any patterns and the methods."""
    test, attrs = test_of(result), result.attrs
    table = words.table(result, {"families": "families"} | _HEADINGS, "contrast", "read_in")
    caption = f"The {test.what} ({test.read.units}), with 95% intervals over families"
    if not test.keeps_patterns:  # whose weights sum to 1
        yield Table("read", caption, table.rename(columns={"read_in": "prompts"}))
    if not full:
        return
    if test.keeps_patterns:
        yield patterns(result)
    yield Methods(
        f"Methods: the {attrs['title'].lower()} of a read",
        f"We read {words.size(result)} ({attrs['split']}) at {test.where}. {_method(result)} "
        f"{Rule.of(attrs).in_words()} No pair was excluded. The analysis is {stamps.evidence(attrs)}.",
        (methods_opening(result),),
    )
    yield Methods("Limits of a read", LIMITS)


def patterns(result: xr.Dataset) -> Plot:
    shown, left_out = first_few(result, "site", _MOST_PATTERNS)
    caption = f"Attention in the first pair, from each row's token to each column's.{left_out.partition(';')[0]}"
    return Plot("attention_pattern", caption.rstrip(".") + ".", shown)


def _method(result: xr.Dataset) -> str:
    fitted = (
        f" The {words.fitted(test_of(result).setting)} is over {subspaces.fitted_on(result)}."
        if "fold" in result
        else ""
    )
    rival = " A fact's margin is against the likeliest other token." * (
        test_of(result).read == LENS and task_of(result) is FACT
    )
    return method(test_of(result), has_means_by_token(result)) + rival + fitted


def map_finding(read_map: xr.Dataset) -> Finding:
    """The site with the largest overall read."""
    means = overall(read_map)
    is_a_lens = test_of(read_map).read == LENS  # whose early blocks may lie far below 0
    at = peak(means["read_mean"] - is_a_lens * means["read_mean"].min())
    what = subject(test_of(read_map), site_name(read_map, *(at[dim] for dim in sweep_of(read_map).dims)))
    largest = amount(means.sel(at), "read", first=True)
    sentence = (
        f"Of {map_size(read_map):,} sites, {what} was the {'highest' if is_a_lens else 'largest in size'}: {largest}."
    )
    return Finding([sentence], _plot(read_map, at["region"]), [PEAK])


def _plot(read_map: xr.Dataset, region: str) -> Plot:
    test = test_of(read_map)
    if test.read == LENS and not sweep_of(read_map).tokens:
        caption = f"The lens at “{region}”, with 95% intervals. Above each block is one pair's likeliest token there."
        return Plot("lens_curve", caption, read_map.sel(region=[region]))
    shown = read_map.sel(region=[region]) if sweep_of(read_map).has_heads else read_map
    return Plot("read_heatmap", f"The mean {test.what}, block by block.", shown)


def map_sections(read_map: xr.Dataset, full: bool) -> Iterator[Part]:
    """A map of a read: its largest sites and, in full, its figures, its cells and the methods."""
    test, sweep = test_of(read_map), sweep_of(read_map)
    prompts = "both prompts" if BOTH in read_map["read_in"] else f"the {read_map['read_in'].item()} prompt"
    yield f"{words.size(read_map)}, read in {prompts}. {_method(read_map)}"
    cells = words.table(overall(read_map), _HEADINGS, *sweep.dims)
    cells.insert(0, "site", [site_name(read_map, *place) for place in cells[sweep.dims].itertuples(index=False)])
    top = cells.sort_values("mean", key=abs, ascending=False, kind="stable").head(_MOST_SITES)
    caption = f"The largest overall reads ({test.read.units}), with 95% intervals over families"
    yield Table("top-sites", caption, top.drop(columns=sweep.dims))
    if test.read == DIRECT:
        total, bias = cells["mean"].sum(), read_map["direct_bias"].mean().item()
        yield f"Together these sites add {total:z.2f} nats to the margin, and the last biases {bias:z.2f}."
    yield f"{PEAK} To test a site, give it to `confirm --site` with the same --read{' and --keys' * bool(test.keys)}."
    if full:
        regions = read_map["region"].values.tolist()
        has_a_figure_each = (sweep.has_heads or test.read == LENS) and not sweep.tokens
        for number, region in enumerate(
            regions if has_a_figure_each else [peak(overall(read_map)["read_mean"])["region"]], 1
        ):
            plot = _plot(read_map, region)
            yield Plot(plot.name, plot.caption, plot.dataset, str(number) if number > 1 else "")
        yield Table("cells", f"The map's cells ({test.read.units})", cells.head(_MOST_ROWS), folded=True)
        yield Methods(
            "Methods: the map of a read",
            f"In the development families we read {map_size(read_map):,} sites, each by itself. {_method(read_map)} "
            f"{Rule.of(read_map.attrs).in_words()} The analysis is exploratory.",
            (methods_opening(read_map),),
        )
        yield Methods("Limits of a read", LIMITS)
    yield numerical_checks(read_map)
