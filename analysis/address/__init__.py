"""ADDRESS-BUILD-1's measures, readers and verdicts."""
