"""The feed of all sessions, and what reads it: named observers, and derived tables."""
