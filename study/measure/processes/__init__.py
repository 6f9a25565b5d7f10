"""Share a stage's jobs among processes. The first keeps the record, and the others, its workers, only score."""
