"""V4 and the studies that users derive from it."""
