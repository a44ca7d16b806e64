"""The feature stores: rows on the host, on the device, in the cache or with their owner."""
