"""Garden-path costs, and the effects of patches on them."""
