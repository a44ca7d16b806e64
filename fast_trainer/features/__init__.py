"""Where feature rows come from: the device, the host, the cache or their owner."""
