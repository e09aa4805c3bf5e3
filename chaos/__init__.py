"""Runs real worker processes on a store, injects faults, and checks what is left."""
