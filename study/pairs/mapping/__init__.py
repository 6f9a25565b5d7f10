"""The map of a patch over the development pairs."""
