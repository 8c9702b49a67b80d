"""The embedded store's database."""
