"""Architectures, checkpoints and weights."""
