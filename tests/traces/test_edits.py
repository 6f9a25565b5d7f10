"""Each kind of change, in both engines, against plain hooks."""

import torch

from patchstudy.traces.job.edits import Zero


def test_a_zero_ablation_agrees_with_hooks(hold_to_hooks):
    hold_to_hooks([Zero()], lambda change, states: torch.zeros(states.shape))
