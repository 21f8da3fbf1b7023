"""What `/metrics` serves. The limits, the usage ledger and plugins' faults add their own."""
