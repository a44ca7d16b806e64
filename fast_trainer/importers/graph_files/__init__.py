"""Readers of graph file formats, which hand their edges and nodes to the table importer."""
