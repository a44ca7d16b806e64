"""Which remote rows a rank keeps."""
