"""Time V4's patching stage, maps, a causal trace, a circuit, DAS and surprisal, beside peers."""

import argparse
import os
import tempfile
from pathlib import Path

import torch
import transformers

from . import (
    attention,
    circuit,
    das,
    heads,
    outcomes,
    patching,
    processes,
    release,
    screening,
    surprisal,
    tokens,
    tracing,
    units,
)
from .timing import processor

# Each has a flag of its name. With none, all run, after V4's stage.
BENCHMARKS = {
    "heads": (heads, "the head map"),
    "workers": (processes, "the head map in one process and in two"),
    "tokens": (tokens, "the block × token map"),
    "trace": (tracing, "the causal trace"),
    "kl": (outcomes, "the head map by KL"),
    "patterns": (attention, "the maps of patterns and of reads"),
    "screen": (screening, "the screened maps"),
    "circuit": (circuit, "the circuit stage"),
    "units": (units, "a circuit of neurons"),
    "das": (das, "the DAS map"),
    "surprisal": (surprisal, "surprisal"),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", help=f"time only V4's stage, on a hub id, a folder, or {' or '.join(patching.SHAPES)}")
for name, (_, what) in BENCHMARKS.items():
    parser.add_argument(f"--{name}", action="store_true", help=f"time only {what}")
parser.add_argument("--memory", action="store_true", help="with --tokens, --kl, --circuit or --units: how memory grows")
parser.add_argument("--against", metavar="COMMIT", help="time only whole commands, beside those of that commit")
parser.add_argument("--commands", nargs="+", choices=release.COMMANDS, default=release.COMMANDS, help="for --against")
parser.add_argument("--rounds", type=int, default=5, help="for --against")
parser.add_argument("--pairs", type=Path, help="a CausalGym folder for the DAS map")
parser.add_argument("--items", type=Path, nargs="+", default=[], help="files of sentences for surprisal")
parser.add_argument("--blocks", type=int, help="fewer blocks for a shape, to fit a small machine")
parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32", help="of V4's stage")
parser.add_argument("--device")
parser.add_argument("--batch-size", type=int)
parser.add_argument("--tree-only", action="store_true")
options = parser.parse_args()
print(f"{processor()}; torch {torch.__version__}, transformers {transformers.__version__}\n")
with tempfile.TemporaryDirectory() as scratch:
    os.environ["PATCHSTUDY_LEDGER"] = str(Path(scratch, "ledger.sqlite"))  # a timing uses up none of your families
    chosen = [name for name in BENCHMARKS if getattr(options, name)]
    everything = not (chosen or options.model or options.against)
    if options.against:
        release.measure(options, Path(scratch))
    if everything or options.model:
        patching.measure(options.model or "HuggingFaceTB/SmolLM2-135M", options, Path(scratch))
    for name in BENCHMARKS if everything else chosen:
        BENCHMARKS[name][0].measure(options, Path(scratch))
