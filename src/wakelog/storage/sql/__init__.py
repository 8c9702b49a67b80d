"""What the two databases share: they have the same tables, and so the same queries.

Queries are spelled for SQLite. `postgres/dialect.py` lists the few words that differ.
"""
