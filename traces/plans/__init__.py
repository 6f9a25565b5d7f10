"""A job as forwards, for the literal engine or the tree."""
