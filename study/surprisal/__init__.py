"""Surprisal at the disambiguating word, and patches with it as their outcome."""
