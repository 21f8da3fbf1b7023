"""Which request of a flow goes first."""
