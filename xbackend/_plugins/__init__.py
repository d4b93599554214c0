"""Finding the backends and extensions, checking their hooks, and loading them."""
