"""What launchers and schedulers say of a job: its ranks, its address and its processes."""
