"""Datasets and their folder format."""
