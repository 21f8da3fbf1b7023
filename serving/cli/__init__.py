"""The `sluice` command. `main` lists its subcommands.

Nothing here may import Ray, which would make every command slow to start.
"""
