"""Turns the files of llm-d's Endpoint Picker (EPP) and of Kthena into a Sluice config.

Start at `translate`. `source` reads the files, and `epp` and `kthena` translate what they hold into
a `draft` of the config. `pod`, `argv` and `shell` find the engine's command in a Kthena pod,
`environment` reads its variables, and `secrets` keeps what is secret in either out of the result.
"""
