"""The config: its keys and rules, shared by the app, the admin routes and the CLI.

`root`, `model` and `role` define the keys, from the outermost section inwards. `file` reads them
from YAML, `show` prints them, and `schema` makes the JSON Schema and the reference from them.
"""
