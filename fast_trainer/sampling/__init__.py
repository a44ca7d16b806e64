"""Random keys, the seed schedule, sampled blocks and access probabilities."""
