"""The live page, and the last minutes that it and `sluice status --watch` show."""
