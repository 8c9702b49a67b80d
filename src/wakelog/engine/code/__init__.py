"""What counts as a step's code, and its digest."""
