"""The foundation, which knows no backend, no framework and no hook."""
