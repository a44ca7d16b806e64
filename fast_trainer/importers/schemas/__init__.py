"""Imports typed and timed graphs from the tables that a schema lists. See docs/tables.md."""
