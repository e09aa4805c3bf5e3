"""The loop that runs a turn, and all that it needs to write to a log."""
