"""Which of the permitted replicas takes a request."""
