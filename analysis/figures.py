"""The report's figures. Each takes a result's Dataset and returns a matplotlib Figure."""

from .address.figures import depth_curves, transfer_maps
from .pairs.figures import pair_margins
from .surprisal.figures import garden_path_cost, region_surprisal, surprisal_patches
from .v4.figures import effects_by_cell, forest, gate_grid, gate_margins, map_heatmaps

__all__ = [
    "depth_curves",
    "effects_by_cell",
    "forest",
    "garden_path_cost",
    "gate_grid",
    "gate_margins",
    "map_heatmaps",
    "pair_margins",
    "region_surprisal",
    "surprisal_patches",
    "transfer_maps",
]
