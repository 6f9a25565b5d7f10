"""Minimal pairs: the gate, the effects, and how they are shown and checked."""
