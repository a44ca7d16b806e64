"""What is learned: a model with its readout, its task and that task's metrics."""
