"""The loader and the device prefetcher."""
