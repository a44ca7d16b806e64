"""The training loop, tasks, checkpoints and the run folder."""
