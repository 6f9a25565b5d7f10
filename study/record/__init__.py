"""A run folder, and the one driver that every stage of every kind of study goes through."""
