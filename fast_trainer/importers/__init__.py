"""Readers that turn a source into a dataset folder."""
