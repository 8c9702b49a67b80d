"""The calls that a workflow can make, one kind to a module."""
