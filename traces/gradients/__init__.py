"""Passes that need gradients: DAS."""
