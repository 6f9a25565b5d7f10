"""Subspaces and means, fitted on other families than those that they score."""
