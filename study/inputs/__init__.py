"""Tables, study files, and text as tokens."""
