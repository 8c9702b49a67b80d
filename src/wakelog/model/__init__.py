"""What wakelog records: events, statuses, errors and values. Nothing here does I/O."""
