"""Prompts, sites, edits, reads and scores, as immutable data. Nothing here loads torch."""
