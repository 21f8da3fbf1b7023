"""Launch plugins: the one chain through which every entry and worker is started."""

from serving.plugins.interface import HookRequest, Launch, LaunchPlugin

__all__ = ["HookRequest", "Launch", "LaunchPlugin"]
