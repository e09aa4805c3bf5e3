"""Reports: the facts that logs yield, their totals in SQL, and the rows that people read."""
