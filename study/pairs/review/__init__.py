"""What is said of a design with no model: its check, its plan, its deviations and its audit."""
