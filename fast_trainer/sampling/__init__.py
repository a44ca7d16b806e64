"""From examples to samples: the schedule, the random keys, the two samplers and `Block`."""
