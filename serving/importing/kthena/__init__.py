"""Kthena: ModelServing, its autoscaling and its routes."""
