"""Token-level jobs in, log-probabilities and states out. Internal: nothing here is public API.

Importing this package, or `job`, loads no torch.
"""
