"""Reads: attention, the logit lens and direct attribution."""
