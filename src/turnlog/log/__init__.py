"""A session's log in a store: its lease, journal, cache, inbox and followers. It knows no agent."""
