"""Circuits: the graph's names, the scores of its edges, and a circuit's faithfulness."""
