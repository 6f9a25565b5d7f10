"""Where the kernel runs: on this machine, or on an NDIF server."""
