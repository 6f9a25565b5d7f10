"""Datasets in; Datasets, figures and reports out. Loads no torch.

The names in `__all__`, and those of `patchstudy.analysis.figures`, are the public API.
"""

from .cells import ResultError
from .results import contrasts
from .runs.reshape import combine, tidy
from .runs.run import Run, open_run
from .stats.intervals import bootstrap, interval, supplementary
from .surprisal.words import word_table
from .v4.contrasts import accuracy, effects, flips
from .v4.gate import diagnose, gate

__all__ = [
    "ResultError",
    "Run",
    "accuracy",
    "bootstrap",
    "combine",
    "contrasts",
    "diagnose",
    "effects",
    "flips",
    "gate",
    "interval",
    "open_run",
    "supplementary",
    "tidy",
    "word_table",
]
