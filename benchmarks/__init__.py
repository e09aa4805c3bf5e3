"""Benchmarks of turnlog beside its peers. Run `python -m benchmarks --help`."""
