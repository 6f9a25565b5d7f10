"""The page, the export and the comparison."""
