"""Tables as people save them: delimited text and Parquet, read in chunks."""
