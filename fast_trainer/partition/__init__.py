"""Partition strategies, and renumbering a dataset into contiguous parts."""
