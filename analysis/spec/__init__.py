"""What a study asks, as values: its tests and its hypotheses. Flags, study files and Python all build these."""
