"""Random workflows on the real engine and a real SQLite store, under faults drawn from one seed.

docs/faults.md gives the method. Run `python -m simulation --help` with tests/ on the path.
"""
