"""Replay: stored turns run again under new code, with the log in place of every tool."""
