"""Finding a circuit on the development families, and testing one on others."""
