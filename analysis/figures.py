"""The report's figures. Each takes a result's Dataset and returns a matplotlib Figure.

`size` is a width in inches, or a width and a height. `ax` is a subplot to draw in, or one for each panel.
"""

import xarray as xr
from matplotlib.figure import Figure

from .address.figures import depth_curves, transfer_maps
from .cells import ResultError
from .pairs.circuits.figures import circuit_graph, circuit_measures, faithfulness_curve, units_by_block
from .pairs.reads.figures import attention_pattern, lens_curve, read_heatmap
from .pairs.shown.figures import (
    block_curves,
    dose_curve,
    estimates_and_patches,
    pair_margins,
    tests_forest,
    token_heatmap,
    unpatched_means,
)
from .plots.canvas import Size, Where
from .plots.forest import forest
from .plots.subspaces import projections, training_curves, transfer_matrix
from .plots.summary import summary
from .results import result_type
from .runs.figures import maps_by_depth, runs_forest
from .surprisal.figures import (
    garden_path_cost,
    paradigm_accuracy,
    region_surprisal,
    surprisal_by_word,
    surprisal_patches,
)
from .v4.figures import effects_by_cell, gate_grid, gate_margins, map_heatmaps
from .wording.parts import Plot

__all__ = [
    "attention_pattern",
    "block_curves",
    "circuit_graph",
    "circuit_measures",
    "depth_curves",
    "dose_curve",
    "effects_by_cell",
    "estimates_and_patches",
    "faithfulness_curve",
    "forest",
    "garden_path_cost",
    "gate_grid",
    "gate_margins",
    "lens_curve",
    "main_figure",
    "map_heatmaps",
    "maps_by_depth",
    "pair_margins",
    "paradigm_accuracy",
    "projections",
    "read_heatmap",
    "region_surprisal",
    "runs_forest",
    "surprisal_by_word",
    "surprisal_patches",
    "tests_forest",
    "token_heatmap",
    "training_curves",
    "transfer_maps",
    "transfer_matrix",
    "units_by_block",
    "unpatched_means",
]


def main_figure(dataset: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """The figure that heads the report of this result, whatever its type."""
    plot = result_type(dataset).finding(dataset).plot
    if plot is None:
        raise ResultError(f"This {dataset.attrs['result']} result has no main figure.")
    return draw(plot, ax=ax, size=size)


def draw(plot: Plot, size: Size = None, ax: Where = None) -> Figure:
    """Draw a report's plot, with the function of this module that it names."""
    if plot.estimates:
        return summary(plot.dataset, plot.estimates, ax=ax, size=size)
    return globals()[plot.name](plot.dataset, ax=ax, size=size)
