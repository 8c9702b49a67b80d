"""Proof of what was recorded: verification, seals and bundles."""
