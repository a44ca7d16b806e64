"""Datasets, their folder format and their importers."""
