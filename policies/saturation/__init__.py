"""Whether a request may go now, and to which replicas."""
