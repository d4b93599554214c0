"""The ranks of a job: how they join, wait for each other, and exchange values."""
