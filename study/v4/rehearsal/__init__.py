"""A tiny Gemma 3 that passes the V4 gate on the shipped families. `train.py` makes it."""
