"""Make all of a design's tests, of whatever type, as one result."""

from __future__ import annotations

import xarray as xr

from patchstudy.analysis.pairs import effects, several
from patchstudy.analysis.pairs.circuits import measures
from patchstudy.analysis.spec.tests import Circuit, Patch, Read
from patchstudy.analysis.spec.units import EDGES
from patchstudy.analysis.stored import test_of

from ..measure.fits.fitted import NO_FITS, Fits
from ..measure.scorer import Scorer
from . import fitting, measure, reading
from .circuits import testing, unit_testing
from .datasets import with_effects
from .design import Design


def scored(design: Design, scorer: Scorer, title: str, split: str, fits: Fits = NO_FITS) -> xr.Dataset:
    """Make each of the design's tests in each pair of `split`, and give the scores. `analysed` adds the effects."""
    by_test = {}
    for name, test in design.tests.items():
        match test:
            case Patch():
                result = measure.at_sites(design, name, scorer, split, fits)
            case Read():
                result = reading.at_sites(design, name, scorer, split, fits)
            case Circuit() if test.of != EDGES:
                result = unit_testing.measure(design, name, test, scorer, fitting.scored(design, split), fits)
            case Circuit():
                found = fits.get(fitting.key("circuit", name))
                result = testing.measure(design, name, test, scorer, fitting.scored(design, split), found)
        by_test[name] = result.assign_attrs(result=several.result_name([test]), title=title, split=split)
    return several.joined(by_test)


def analysed(design: Design, scores: xr.Dataset) -> xr.Dataset:
    """What `scored` gave, with its effects and their intervals."""

    def analyse(result: xr.Dataset) -> xr.Dataset:
        match test_of(result):
            case Circuit():
                return result.assign(measures.of_a_test(result))
            case Read():
                return reading.analysed(design, result)
        return with_effects(design, result.assign(effects.from_scores(result)))

    return several.each_test(scores, analyse)
