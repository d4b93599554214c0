"""The front end: discovery, selection, and the `Backend` facade over the hooks."""
