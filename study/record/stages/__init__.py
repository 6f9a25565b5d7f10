"""Starting a run, and driving its stages."""
