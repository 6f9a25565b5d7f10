"""The gate and the contrasts of V4-style studies."""
