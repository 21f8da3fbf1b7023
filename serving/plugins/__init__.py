"""Launch plugins, which decide the command line and environment of every engine process.

`interface` is what a plugin's author sees, `builtin` has Sluice's own plugins, `ref` names a plugin
in the config, and `chain` runs them in order.
"""

from serving.plugins.interface import HookRequest, Launch, LaunchPlugin

__all__ = ["HookRequest", "Launch", "LaunchPlugin"]
