"""Reading a table of pairs."""
