"""Passes that need gradients: DAS, the scores of edges, and screening."""
