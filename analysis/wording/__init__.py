"""A result as sentences and tables, and those as Markdown or LaTeX."""
