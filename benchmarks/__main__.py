"""Time V4's patching stage, maps, a causal trace, a circuit, DAS and surprisal, beside peers."""

import argparse
import os
import tempfile
from pathlib import Path

import torch
import transformers

from . import attention, circuit, das, heads, outcomes, patching, release, screening, surprisal, tokens, tracing, units
from .timing import processor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", help=f"time only V4's stage, on a hub id, a folder, or {' or '.join(patching.SHAPES)}")
parser.add_argument("--heads", action="store_true", help="time only the head map")
parser.add_argument("--tokens", action="store_true", help="time only the block × token map")
parser.add_argument("--trace", action="store_true", help="time only the causal trace")
parser.add_argument("--kl", action="store_true", help="time only the head map by KL, and measure its memory")
parser.add_argument("--patterns", action="store_true", help="time only the maps of patterns and of reads")
parser.add_argument("--screen", action="store_true", help="time only the screened maps")
parser.add_argument("--circuit", action="store_true", help="time only the circuit stage")
parser.add_argument("--units", action="store_true", help="time only a circuit of neurons, and a dictionary's memory")
parser.add_argument("--tenfold", action="store_true", help="time the circuit stage on ten times the pairs too")
parser.add_argument("--surprisal", action="store_true", help="time only surprisal")
parser.add_argument("--das", action="store_true", help="time only the DAS map")
parser.add_argument("--against", metavar="COMMIT", help="time only whole commands, beside those of that commit")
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
    alone = (
        "model",
        "heads",
        "tokens",
        "trace",
        "kl",
        "patterns",
        "screen",
        "circuit",
        "units",
        "das",
        "surprisal",
        "against",
    )
    everything = not any(getattr(options, name) for name in alone)
    if options.against:
        release.measure(options.against, Path(scratch))
    if everything or options.model:
        patching.measure(options.model or "HuggingFaceTB/SmolLM2-135M", options, Path(scratch))
    if everything or options.heads:
        heads.measure(options, Path(scratch))
    if everything or options.tokens:
        tokens.measure(options, Path(scratch))
    if everything or options.trace:
        tracing.measure(options, Path(scratch))
    if everything or options.kl:
        outcomes.measure(options, Path(scratch))
    if everything or options.patterns:
        attention.measure(options, Path(scratch))
    if everything or options.screen:
        screening.measure(options, Path(scratch))
    if everything or options.circuit:
        circuit.measure(options, Path(scratch))
    if everything or options.units:
        units.measure(options, Path(scratch))
        units.measure_memory(Path(scratch))
    if everything or options.das:
        das.measure(options, Path(scratch))
    if everything or options.surprisal:
        surprisal.measure(options, Path(scratch))
