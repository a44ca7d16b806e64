"""From samples and rows to batches on the device: the batch stream, and `Loader` above it."""
