"""Time V4's patching stage and the head map, each beside its peers."""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers

from . import heads, patching

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", help=f"time only V4's stage, on a hub id, a folder, or {' or '.join(patching.SHAPES)}")
parser.add_argument("--heads", action="store_true", help="time only the head map")
parser.add_argument("--blocks", type=int, help="fewer blocks for a shape, to fit a small machine")
parser.add_argument("--device")
parser.add_argument("--batch-size", type=int)
parser.add_argument("--tree-only", action="store_true")
options = parser.parse_args()
print(f"torch {torch.__version__}, transformers {transformers.__version__}\n")
with tempfile.TemporaryDirectory() as scratch:
    if not options.heads:
        patching.measure(options.model or "HuggingFaceTB/SmolLM2-135M", options, Path(scratch))
    if options.heads or not options.model:
        heads.measure(options, Path(scratch))
