"""How many jobs fit in one tree, and how many tokens in a forward on the graph, by estimates of what they hold."""

from __future__ import annotations

from typing import cast

from .models.checkpoint import Checkpoint
from .plans.plan import Plan, Step
from .plans.wire import Branching

COPIES = 3  # of the attention scores, and of the logits, that exist at once in float32
STATES_IN_A_BLOCK = 24  # of a token at once, in units of the model's width. Most are the MLP's.
ROW_TOKENS = 288  # in a forward on the graph. More make larger products, but attention grows as their square.
GRAPH_BYTES = 10**9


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


def graph_bytes(checkpoint: Checkpoint, tokens: int, with_gradients: bool) -> int:
    """What a forward on the graph holds for so many tokens: the senders' changes, and receivers' inputs."""
    receivers, senders = checkpoint.graph.size
    # With gradients every block's inputs are held, and its usual states too. Without, only one block's.
    inputs = (
        3 * receivers + STATES_IN_A_BLOCK * checkpoint.blocks if with_gradients else 4 * receivers / checkpoint.blocks
    )
    return int(4 * tokens * checkpoint.hidden_size * (senders + inputs))


def row_tokens(checkpoint: Checkpoint, with_gradients: bool = False) -> int:
    """How many tokens a forward on the graph takes. It depends on the model alone, so that any run rounds alike."""
    allowed = max(GRAPH_BYTES, checkpoint.parameters)  # a quarter of the weights' own size
    return max(1, min(ROW_TOKENS, allowed // graph_bytes(checkpoint, 1, with_gradients)))
