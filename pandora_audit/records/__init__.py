"""From files and datasets to records, and from records to token ids with a loss mask."""
