"""How many jobs fit in one tree, by an estimate of what its forwards hold."""

from __future__ import annotations

from typing import cast

from .models.checkpoint import Checkpoint
from .plans.plan import Plan, Step
from .plans.wire import Branching

COPIES = 3  # of the attention scores, and of the logits, that exist at once in float32
STATES_IN_A_BLOCK = 24  # of a token at once, in units of the model's width. Most are the MLP's.


def jobs_that_fit(plan: Plan, checkpoint: Checkpoint, itemsize: int, room: int, most: int) -> int:
    """How many jobs with this plan can be merged within `room` bytes: at least 1, and at most `most`."""
    fitting = (
        jobs
        for jobs in range(most, 1, -1)
        if max(_bytes(step, jobs, checkpoint, itemsize) for step in plan.steps) <= room
    )
    return next(fitting, 1)


def _bytes(step: Step, jobs: int, checkpoint: Checkpoint, itemsize: int) -> int:
    """What a forward holds if so many jobs share it. They lengthen a trunk's one row, and add rows to the branches."""
    how = cast("Branching", step.how)
    rows, tokens = step.forward["inputs"]["input_ids"].shape
    if not how["stem"]:
        rows, tokens = (rows, jobs * tokens) if rows == 1 else (jobs * rows, tokens)
    attended = how["context"].shape[1] + tokens
    keys_and_values = 2 * rows * attended * checkpoint.key_width * checkpoint.blocks * itemsize
    states = rows * tokens * checkpoint.hidden_size * (STATES_IN_A_BLOCK + len(how["holds"])) * itemsize
    attention = COPIES * rows * checkpoint.heads * tokens * attended * 4
    logits = COPIES * jobs * len(step.reads["nodes"]) * checkpoint.vocabulary * 4
    return int(keys_and_values + states + attention + logits)
