"""Counts the traffic of a partitioned run without making it."""
