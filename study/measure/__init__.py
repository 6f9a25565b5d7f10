"""Labelled queries in, labelled scores out. Knows no kind of study, and no folder."""
