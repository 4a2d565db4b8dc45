"""GitHub code scanning: its requirements on a log, and conversion of a log to meet them."""
