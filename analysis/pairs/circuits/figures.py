"""Figures of circuits: the graph by block, the faithfulness curve, and a tested circuit beside random ones."""

from __future__ import annotations

import itertools

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch
from matplotlib.ticker import MaxNLocator

from ...cells import ResultError
from ...plots.canvas import COLOURS, Canvas, Size, Where, dots, style
from ...plots.fonts import labels
from ...spec import units as unit_names
from .. import several
from .graph import INPUT, LOGITS, Graph, largest
from .measures import MOST_DRAWN, RATIO_NAMES, dim_of, has_scores, kind_of, ratios_of, size_to_show

_POSITIVE, _NEGATIVE, _UNSCORED = COLOURS[1], COLOURS[0], "0.45"
_ROW = 0.24  # inches


def _only_circuit(result: xr.Dataset) -> xr.Dataset:
    """A result of `circuit`, or the one circuit among a result's tests."""
    circuits = [result] if result.attrs["result"] == "circuit" else list(several.circuits(result).values())
    if len(circuits) != 1:
        raise ResultError(f"This result has {len(circuits)} circuits. Select one, as in result.sel(test=NAME).")
    return circuits[0]


def circuit_graph(result: xr.Dataset, edges: int | None = None, *, ax: Where = None, size: Size = None) -> Figure:
    """A circuit from the input, at the bottom, to the logits: a tested one, or so many `edges` of largest score."""
    result = _only_circuit(result)
    if dim_of(result) == "unit":
        raise ResultError(f"A circuit of {kind_of(result)} has no graph. Draw it with units_by_block.")
    graph = Graph.of(result.attrs)
    scores = result["edge_score"].to_series()
    if has_scores(result):
        count = edges or min(size_to_show(result), MOST_DRAWN)
        links = _links(graph, scores, count)
    else:
        links = _links(graph, scores * np.nan, len(scores))
    nodes = sorted({INPUT, LOGITS, *itertools.chain(*links.index)}, key=graph.nodes.index)
    rows = {name: row for row, name in enumerate(dict.fromkeys(map(_layer_of, nodes)))}
    places = {node: (x, rows[_layer_of(node)]) for node, x in _across(nodes, links).items()}

    canvas = Canvas(result, ax, size, 1, (3, max(1.5, min(_ROW * len(rows), 8))))
    [axis] = canvas.axes
    _draw_links(axis, links, places)
    for node, place in places.items():
        is_head = node.startswith("a")
        box = {
            "boxstyle": "round,pad=0.12",
            "facecolor": "white" if is_head else "0.88",
            "edgecolor": "0.3",
            "linewidth": 0.5,
        }
        axis.text(
            *place, node[1:].replace(".h", ".") if is_head else node, ha="center", va="center", bbox=box, zorder=3
        )
    axis.set(xlim=(0, 1), ylim=(-0.6, len(rows) - 0.4))
    axis.set_axis_off()
    if links.notna().any():
        axis.plot([], [], color=_POSITIVE, label="for the answer")
        axis.plot([], [], color=_NEGATIVE, label="against it")
        canvas.legend()
    return canvas.done()


def _links(graph: Graph, scores: pd.Series, count: int) -> pd.Series:
    """The score between each two nodes, over those of the `count` largest edges that lie on a whole path."""
    kept = scores[largest(scores.abs().fillna(0).to_numpy(), count)]
    inside = graph.pruned(graph.chosen(kept.index))
    names = np.array(graph.nodes)
    index = pd.MultiIndex.from_arrays([names[ends[inside]] for ends in graph.ends])
    on_a_path = pd.Series(kept[np.array(graph.edges)[inside]].to_numpy(), index)
    return on_a_path.groupby(level=[0, 1]).sum(min_count=1)


def _layer_of(node: str) -> str:
    """What the nodes of one row share: a block's heads stand side by side."""
    return node.partition(".")[0]


def _across(nodes: list[str], links: pd.Series) -> dict[str, float]:
    """Each node's place from left to right, between 0 and 1. Graphviz orders each row so that few lines cross."""
    import pygraphviz

    rows = [list(row) for _, row in itertools.groupby(nodes, _layer_of)]
    layout = pygraphviz.AGraph(directed=True, splines="false", nslimit=5)
    for row in rows:
        layout.add_nodes_from(row)
        layout.add_subgraph(row, rank="same")
    layout.add_edges_from(links.index)
    for lower, upper in itertools.pairwise(rows):  # so that rows keep the order of their blocks
        layout.add_edge(lower[0], upper[0], weight=0)
    layout.layout("dot")
    found = pd.Series({node: float(layout.get_node(node).attr["pos"].split(",")[0]) for node in nodes})

    # Graphviz leaves a lane for every long line, which no page has room for. So only its order is kept.
    wanted = found.rank(pct=True) * 0.86 + 0.07
    gap = min(0.11, 0.9 / max(map(len, rows)))
    places = {INPUT: 0.5, LOGITS: 0.5}
    for row in rows[1:-1]:
        ordered = wanted[row].sort_values()
        steps = gap * np.arange(len(ordered))
        pushed = np.minimum(np.maximum.accumulate(ordered.to_numpy() - steps), 0.95 - steps[-1]) + steps
        places |= dict(zip(ordered.index, pushed.tolist(), strict=True))
    return places


def _draw_links(axis: Axes, links: pd.Series, places: dict[str, tuple[float, int]]) -> None:
    """Draw the weakest first and faintest, so that the strongest stay legible among hundreds."""
    strengths = (links.abs() / links.abs().max()).fillna(0.15).sort_values()
    for (sender, target), strength in strengths.items():
        score = links[sender, target]
        colour = _UNSCORED if np.isnan(score) else _POSITIVE if score >= 0 else _NEGATIVE
        # Bowed, so that a long line does not hide behind the nodes between its ends.
        bow = 0.08 if places[sender][0] > places[target][0] else -0.08
        line = {"linewidth": 0.3 + 4 * strength, "alpha": 0.25 + 0.7 * strength**0.5, "color": colour}
        axis.add_patch(
            FancyArrowPatch(places[sender], places[target], arrowstyle="-", connectionstyle=f"arc3,rad={bow}", **line)
        )


def units_by_block(result: xr.Dataset, units: int | None = None, *, ax: Where = None, size: Size = None) -> Figure:
    """How many of a circuit's units each block has: of a tested one, or of so many `units` of largest score."""
    result = _only_circuit(result)
    if dim_of(result) == "edge":
        raise ResultError("This circuit is of edges. Draw it with circuit_graph.")
    scores = result["unit_score"].to_series()
    scores = scores[largest(scores.abs().fillna(0).to_numpy(), units or size_to_show(result))]
    layers = np.array([unit_names.parse(name)[0].layer for name in scores.index])
    blocks = np.arange(layers.max() + 1)
    canvas = Canvas(result, ax, size, 1, (3, 2.1))
    [axis] = canvas.axes
    below = np.zeros(len(blocks))
    groups = [(scores >= 0, _POSITIVE, "for the answer"), (scores < 0, _NEGATIVE, "against it")]
    for chosen, colour, label in groups if has_scores(result) else [(scores.isna(), _UNSCORED, "")]:
        counts = np.bincount(layers[chosen.to_numpy()], minlength=len(blocks))
        axis.bar(blocks, counts, bottom=below, color=colour, label=label)
        below = below + counts
    for each in (axis.xaxis, axis.yaxis):
        each.set_major_locator(MaxNLocator(integer=True))
    axis.set(xlabel="block", ylabel=f"{kind_of(result)} in the circuit", ylim=(0, 1.05 * below.max()))
    if has_scores(result):
        canvas.legend()
    return canvas.done()


def faithfulness_curve(found: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """Faithfulness by the circuit's size, with its 95% band, for members ranked by absolute and by signed score."""
    found = found.sel(size=found["size"] > 0)
    canvas = Canvas(found, ax, size, 1, (3, 2.3))
    [axis] = canvas.axes
    for level in (0, 1):
        axis.axhline(level, color="grey", linewidth=0.8)
    for index, (name, label) in enumerate(
        {"faithfulness": "by |score|", "signed_faithfulness": "by signed score"}.items()
    ):
        look = style(index)
        axis.fill_between(
            found["size"], found[f"{name}_low"], found[f"{name}_high"], color=look["color"], alpha=0.2, linewidth=0
        )
        axis.plot(found["size"], found[name], markersize=3, linewidth=1.2, label=label, **look)
    axis.set(xscale="log", xlabel=f"{kind_of(found)} in the circuit", ylabel="faithfulness")
    canvas.legend()
    return canvas.done()


def circuit_measures(result: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """A tested circuit's faithfulness and necessity by contrast, with 95% intervals, beside their controls."""
    result = _only_circuit(result)
    contrasts = result["contrast"].values[result["faithfulness"].notnull().values].tolist()
    result = result.sel(contrast=contrasts[:1] if result.sizes["stratum"] == 1 else contrasts)
    rows = np.arange(result.sizes["contrast"])
    canvas = Canvas(result, ax, size, 1, (3, 0.65 * len(rows) + 0.8))
    [axis] = canvas.axes
    for level in (0, 1):
        axis.axvline(level, color="grey", linewidth=0.8)
    for index, name in enumerate(ratios_of(result)):
        look, heights = style(index), rows + 0.16 * (index - 1.5)
        axis.hlines(heights, result[f"{name}_low"], result[f"{name}_high"], color=look["color"], linewidth=1.6)
        axis.plot(result[name], heights, linestyle="none", markersize=4, label=RATIO_NAMES[name], **look)
    random = result["random_faithfulness"].transpose("contrast", "random")
    dots(axis, random.values.ravel(), np.repeat(rows + 0.24, random.sizes["random"]), "black")
    axis.plot([], [], ".", color="black", alpha=0.5, label="random circuits' faithfulness")
    axis.set_yticks(rows, labels(result["contrast"].values, max(13, canvas.letters // 4)))
    axis.set(xlabel="share of the full model's margin over the empty one's", ylim=(len(rows) - 0.5, -0.5))
    canvas.legend()
    return canvas.done()
