"""Score every unit of some sites from one gradient, and say which tokens a unit promotes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .. import feature_kernel
from ..engine import Engine
from ..errors import EngineError
from ..job.screening import Screen
from ..job.sites import Site
from ..plans.dictionaries import coder
from ..plans.plan import Plan
from ..plans.wire import Layout, Memory
from . import screening


def scores(engine: Engine, method: str, screens: Sequence[Screen], places: Sequence[Site]) -> np.ndarray:
    """Each unit's (new − t) · gradient, summed over the screens and their tokens. The places' units lie end to end.

    The screens' edits at these places are only estimated. Any others are really made.
    """
    points = [place.point for place in places]

    def run(model: Any, layout: Layout, plan: Plan, some: Sequence[Screen], trunk: Memory | None) -> np.ndarray:
        by_point = {place.point: np.zeros(engine.checkpoint.width(place)) for place in places}
        for (_, point), gradient in screening.gradients(model, layout, plan, some, trunk, points).items():
            by_point[point] += gradient.sum(dim=(0, 1)).cpu().numpy()
        return np.concatenate([by_point[point] for point in points])

    total = np.sum(screening.in_passes(engine, method, screens, run), axis=0)
    if not np.isfinite(total).all():
        raise EngineError(screening.NOT_FINITE)
    return total


def promoted(engine: Engine, site: Site, count: int) -> list[int]:
    """The tokens whose logits one neuron or feature raises most, if what it adds went straight to the final norm."""
    if not engine.checkpoint.layout["final_norm"]:
        return []
    return engine.call("literal", _promoted, site, engine.checkpoint.width(site.whole), count)


@torch.no_grad()
def _promoted(model: Any, layout: Layout, site: Site, width: int, count: int) -> list[int]:
    def through(path: str, vector: torch.Tensor) -> torch.Tensor:
        """What a module makes of a vector, without its bias."""
        module = model.get(path)._module  # noqa: SLF001
        weight = next(module.parameters(), vector)
        vector = vector if weight.is_meta else vector.to(weight)
        return module(vector) - module(0 * vector)

    vector = torch.zeros(1, width)
    vector[0, site.units] = 1
    if site.dictionary:
        weights = coder(site.dictionary)
        vector = feature_kernel.decode(weights, vector.to(weights["weights"]["W_dec"]))
    else:
        vector = through(layout["places"][site.point]["module"], vector)
        if norm := layout.get("wiring", {}).get("after_mlp"):
            vector = through(f"{layout['blocks']}.{site.layer}.{norm}", vector)
    return through(layout["head"], through(layout["final_norm"], vector))[0].topk(count).indices.tolist()
