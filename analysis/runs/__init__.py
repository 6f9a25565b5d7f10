"""Reading runs, of any format, one at a time or side by side."""
