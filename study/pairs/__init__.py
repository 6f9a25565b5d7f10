"""Minimal pairs: V4's method, for any question that two prompts and two answers can put."""
