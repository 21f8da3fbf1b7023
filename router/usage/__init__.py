"""The usage ledger: a row for each request, and totals for each day, in one SQLite file."""
