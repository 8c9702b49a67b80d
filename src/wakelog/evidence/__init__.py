"""What runs leave behind: files, published values and commits, with the proof of the record."""
