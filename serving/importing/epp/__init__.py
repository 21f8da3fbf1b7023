"""EPP: its picker config, and the Kubernetes resources around it."""
