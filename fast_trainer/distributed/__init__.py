"""Starting ranks, joining them, and moving data between them."""
