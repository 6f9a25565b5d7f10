"""What figures share, with the forest plot and the heat map."""
