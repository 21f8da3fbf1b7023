"""Turns the files of llm-d's Endpoint Picker (EPP) and of Kthena into a Sluice config."""
