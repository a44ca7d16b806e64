"""The trainer, its options, and the problems that it solves."""
