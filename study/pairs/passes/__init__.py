"""The passes that a test makes over a pair: their edits, and what is read from them."""
