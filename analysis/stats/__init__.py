"""Intervals, hypotheses and power."""
