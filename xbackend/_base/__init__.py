"""The foundation: pure Python that knows no backend, no framework and no hook."""
