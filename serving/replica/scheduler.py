"""The class that vLLM gets as `--scheduler-cls`: its own scheduler, with the plugin mixed in."""

import contextlib
import copy
from typing import TYPE_CHECKING, Any

from serving.arbiter import Arbiter
from serving.replica.mends import hear_every_worker
from serving.replica.report_socket import ReportSocket
from serving.replica.scheduler_plugin import SchedulerPlugin

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class Scheduler:
    """Builds the scheduler that vLLM would have built, with the plugin unless it is for diffusion.

    vLLM does not match a named class to its settings, so the base class is chosen only here.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        config = kwargs.get("vllm_config") or args[0]
        with contextlib.suppress(ImportError):  # no other code of ours runs in an engine's core
            hear_every_worker()
        if getattr(config, "diffusion_config", None):
            from vllm.v1.core.sched import diffusion_scheduler as diffusion

            if config.scheduler_config.async_scheduling:
                return diffusion.DiffusionAsyncScheduler(*args, **kwargs)
            return diffusion.DiffusionScheduler(*args, **kwargs)
        defaults = copy.copy(config.scheduler_config)
        defaults.scheduler_cls = None
        plugin = SchedulerPlugin(Arbiter(), ReportSocket.from_environment().publish)
        return with_plugin(defaults.get_scheduler_cls())(plugin, *args, **kwargs)


def with_plugin(base: type) -> type:
    """Return a subclass of a vLLM scheduler, whose first argument is a `SchedulerPlugin`."""
    return type(base.__name__, (_PluginMixin, base), {})


class _PluginMixin(_Base):  # type: ignore[misc]
    """Tells the plugin of each request and step. It passes on whatever arguments vLLM gives."""

    def __init__(self, plugin: SchedulerPlugin, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._plugin = plugin
        plugin.attach(self)

    def add_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        result = super().add_request(request, *args, **kwargs)
        self._plugin.added(request)
        return result

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as step:
            self._plugin.before_step(step)
            output = super().schedule(*args, **kwargs)
        self._plugin.scheduled(output)
        return output

    def update_from_output(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = super().update_from_output(scheduler_output, *args, **kwargs)
        self._plugin.stepped(scheduler_output)
        return outputs
