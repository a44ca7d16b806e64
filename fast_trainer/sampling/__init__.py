"""Random keys, the seed schedule and sampled blocks."""
