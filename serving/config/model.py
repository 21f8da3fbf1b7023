"""The config of one model: engines that Sluice launches, or servers that someone else runs.

The keys that launch engines follow Kthena's ModelServing.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator
from pydantic.alias_generators import to_camel

from policies.settings import (
    Count,
    Duration,
    Problem,
    Settings,
    TimeLimit,
    Written,
    entries,
    repeats,
    suggest,
    validation_error,
)
from router.config.routing import Fallback, Name, Objective
from router.config.secrets import EnvValue
from router.flow.config import FlowControl, Prices, TokenWeights
from serving.config.role import ROLLING_UPDATE_KEYS, Autoscaling, Role, RolloutStrategy, Scalable
from serving.engine_args import MOST_AWAKE_GPU_SHARE, memory_share
from serving.plugins.ref import PluginRef

# The keys that apply to a model with `endpoints`. All others are about launching engines.
KEYS_FOR_ENDPOINTS = {
    "name",
    "model",
    "endpoints",
    "apiKey",
    "stallTimeout",
    "fallbacks",
    "flowControl",
    "objectives",
    "tokenWeights",
    "prices",
}
# A model with one engine that sleeps must wait for whichever neighbour has that engine's GPU.
SLEEPING_ENGINES = 2
# People have an address to hand as OpenAI's clients take it, with /v1, or as curl does.
_API_PATH = re.compile(
    r"(/v1(/(completions|responses|messages|embeddings|rerank|score|models))?"
    r"|/v1/audio/trans(cription|lation)s|/v2/(embed|rerank)|(/v1)?/chat/completions)$"
)


def _base_url(url: str) -> str:
    """Check an endpoint's URL, and return it without a trailing `/`, `/v1` or route of the API."""
    parts = urlsplit(url.strip())
    if (
        parts.scheme not in ("http", "https")
        or not parts.hostname
        or parts.query
        or parts.fragment
        or parts.port == 0
    ):
        raise ValueError("should be a URL such as http://127.0.0.1:9001")
    if parts.username or parts.password:
        raise ValueError("must not hold a password, which status would show; use apiKey")
    return parts._replace(path=_API_PATH.sub("", parts.path.rstrip("/"))).geturl()


class Adapter(Settings):
    """A LoRA adapter that a model's engines load."""

    name: Name
    """Clients send this name as `model` to use the adapter."""
    source: Annotated[str, Field(min_length=1)]
    """Says where the adapter is: a Hugging Face name, perhaps with `@revision`, or a folder that
    exists on every node."""


class GangPolicy(Settings):
    """The part of a group that must fit on the cluster before any of it starts."""

    min_role_replicas: dict[str, Count] = {}
    """Gives, for each role, the fewest replicas that a group can start with. The default is the
    role's `replicas`, or its `minReplicas` if it is autoscaled."""


class TopologyPolicy(Settings):
    """A rule that keeps replicas on nodes with the same value of one Ray node label."""

    highest_tier_name: Annotated[str, Field(min_length=1)]
    """Names the node label, such as one that gives a node's rack."""
    mode: Literal["hard", "soft"] = "hard"
    """Says what happens when no single value of the label has room: `hard` waits, and `soft`
    spreads over several."""


class NetworkTopology(Settings):
    """The parts of a model that must be placed close together."""

    group_policy: TopologyPolicy | None = None
    """Keeps all the replicas of a group together."""
    role_policy: TopologyPolicy | None = None
    """Keeps each entry together with its workers."""


class Model(Scalable):
    """A model that clients can ask for, and how it is served."""

    name: Name
    """Clients send this name as `model`."""
    model: Annotated[str, Field(min_length=1)] | None = None
    """Says what vLLM loads: a Hugging Face name or a path. With `endpoints` or `command`, it is
    what that server calls the model, if that differs from `name`."""
    adapters: list[Adapter] = []
    """Lists [LoRA adapters](fleet.md#adapters) to load into the engines."""
    roles: Annotated[list[Role], Field(min_length=1)] = [Role()]
    """Lists the kinds of engine that make up each group. The default is one vLLM role, named
    `server`."""
    sleep: Annotated[bool, Field(strict=True)] = False
    """Lets the model [take turns on GPUs](fleet.md#many-models-on-few-gpus) with others that have
    this key, and sleep in between. It needs `autoscaling` with `minReplicas: 0`."""
    plugins: list[PluginRef] = []
    """Lists [launch plugins](fleet.md#launch-plugins), which run in this order."""
    gang_policy: GangPolicy = GangPolicy()
    """Sets how much of a group must be [placed](fleet.md#placement) before it starts."""
    network_topology: NetworkTopology = NetworkTopology()
    """Keeps a group, or an entry and its workers, on nodes that are close together."""
    rollout_strategy: RolloutStrategy = RolloutStrategy()
    """Sets how a new revision is [rolled out](fleet.md#rollouts)."""
    recovery_policy: Literal["RoleRecreate", "ServingGroupRecreate", "None"] = "RoleRecreate"
    """Chooses what [restarts](fleet.md#recovery) when a process fails: its entry and workers, its
    whole group, or that process alone."""
    restart_grace_period_seconds: Duration = 0.0
    """For this long, a failed process is restarted alone. After that, `recoveryPolicy` applies."""
    startup_timeout: TimeLimit = 1800.0
    """Limits how long an engine may take to download its model and become ready, and how long a new
    revision may wait to be placed."""
    drain_timeout: TimeLimit = 600.0
    """Limits how long an engine that is being removed may take to finish its requests."""
    stall_timeout: TimeLimit = 60.0
    """A busy engine that makes no progress for this long is [treated as
    hung](fleet.md#engines-that-look-healthy)."""
    endpoints: Annotated[
        list[Annotated[str, AfterValidator(_base_url)]] | None, Field(min_length=1)
    ] = None
    """Lists the URLs of servers that someone else runs. Sluice then launches nothing, and refuses
    the keys that launch engines."""
    api_key: EnvValue | None = Field(default=None, repr=False)
    """Gives the bearer token that Sluice sends to `endpoints`."""
    fallbacks: list[Fallback] = []
    """Lists the models that [take its requests](fleet.md#fallbacks) when it is down, cold or would
    be late. They are tried in this order."""
    flow_control: FlowControl = FlowControl()
    """Overrides the top level's `flowControl` for this model, key by key."""
    objectives: list[Objective] = []
    """Adds objectives for this model. Each replaces a top-level objective of the same name."""
    token_weights: TokenWeights = TokenWeights()
    """Sets how much this model's tokens count toward tenants' [limits](tenants.md#limits)."""
    prices: Prices | None = None
    """Sets what this model's tokens [cost](tenants.md#prices), in the bill and against budgets of
    money. Without it they are free."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterator[Problem]:
        yield from super().conflicts(written)
        yield from repeats(written, "objectives")
        if "endpoints" in written:
            for key in map(to_camel, cls.model_fields):
                if key in written and key not in KEYS_FOR_ENDPOINTS:
                    yield (key,), "has no effect with `endpoints`, which Sluice does not launch"
        else:
            yield from _launch_problems(written)
            yield from _role_name_problems(written)
            yield from _plugin_scope_problems(written)
            yield from _gang_problems(written)
            yield from _rollout_problems(written)
            yield from _sleep_problems(written)

    @field_validator("roles")
    @classmethod
    def _pass_autoscaling_to_roles(cls, roles: list[Role], info: ValidationInfo) -> list[Role]:
        autoscaling = info.data.get("autoscaling")
        if not autoscaling:
            return roles
        return [_inherit_autoscaling(role, autoscaling) for role in roles]

    @model_validator(mode="after")
    def _check_room_for_neighbours(self) -> Self:
        if self.sleep and (memory_share(self.roles[0].engine_args) or 0) > MOST_AWAKE_GPU_SHARE:
            why = f"should be at most {MOST_AWAKE_GPU_SHARE} with `sleep`, or no neighbour fits"
            raise validation_error([(("roles", 0, "engineArgs", "gpu-memory-utilization"), why)])
        return self

    @property
    def initial_count(self) -> int:
        if self.sleep and "replicas" not in self.model_fields_set:
            return self.replica_range.clamp(SLEEPING_ENGINES)
        return super().initial_count

    @property
    def autoscaled(self) -> bool:
        """Whether the model or any of its roles has an `autoscaling` section."""
        return any(part.autoscaling for part in (self, *self.roles))

    @property
    def asks_for_gpus(self) -> bool:
        """Whether any of its vLLM roles is given `gpus` or an `acceleratorType`."""
        return any(role.kind == "vllm" and role.asks_for_gpus for role in self.roles)

    @property
    def rolls_by_role(self) -> bool:
        """Whether a rollout replaces only the roles that changed, and not whole groups."""
        return self.rollout_strategy.type == "RoleRollingUpdate"

    @property
    def served_name(self) -> str:
        """The model's name on a server that Sluice did not name: an endpoint or a `command`."""
        return self.model or self.name


def _inherit_autoscaling(role: Role, of_model: Autoscaling) -> Role:
    """Return the role, with the autoscaling keys that it leaves unset taken from its model.

    `minReplicas` and `maxReplicas` are never inherited.
    """
    own = role.autoscaling
    if not own:
        return role
    keys = of_model.model_fields_set - own.model_fields_set - {"min_replicas", "max_replicas"}
    values = dict(own) | {key: getattr(of_model, key) for key in keys}
    # Inherited keys do not count as set, or a rollback would write them into the role.
    merged = Autoscaling.model_construct(own.model_fields_set, **values)
    return role.model_copy(update={"autoscaling": merged})


# The rules below read a model's keys as they were written, before validation, so that one run
# reports every error. They skip a value of the wrong shape, which its own field reports.


def _launch_problems(written: Written) -> Iterator[Problem]:
    """Report a vLLM role with no model to load, and an `apiKey` with no endpoint to use it on."""
    runs_vllm = any(
        role.get("engine") in (None, "vllm") and not role.get("command")
        for role in _roles_by_name(written).values()
    )
    if runs_vllm and "model" not in written:
        yield ("model",), "is required: what vLLM should load (or give `endpoints` or a `command`)"
    if "apiKey" in written:
        yield ("apiKey",), "has no effect without `endpoints`"


def _role_name_problems(written: Written) -> Iterator[Problem]:
    """Report a role name that is used twice, and `prefill` or `decode` without the other."""
    named = [{"name": role.get("name") or "server"} for _, role in entries(written, "roles")]
    yield from repeats({"roles": named}, "roles")
    if len(_roles_by_name(written).keys() & {"prefill", "decode"}) == 1:
        yield ("roles",), "a role named prefill needs one named decode, and the other way round"


def _plugin_scope_problems(written: Written) -> Iterator[Problem]:
    """Report a plugin whose scope names a role that the model does not have."""
    roles = _roles_by_name(written)
    for index, plugin in entries(written, "plugins"):
        scoped = _section(plugin, "scope").get("roles")
        for position, name in enumerate(scoped if isinstance(scoped, list) else ()):
            if str(name) not in roles:
                path = ("plugins", index, "scope", "roles", position)
                yield path, f"there is no role {name!r}; {suggest(name, roles)}"


def _gang_problems(written: Written) -> Iterator[Problem]:
    """Report a gang that names an unknown role, or needs more replicas than a role can have."""
    roles = _roles_by_name(written)
    for name, least in _section(_section(written, "gangPolicy"), "minRoleReplicas").items():
        path = ("gangPolicy", "minRoleReplicas", str(name))
        if name not in roles:
            yield path, f"there is no role {name!r}; {suggest(name, roles)}"
            continue
        role = roles[name]
        most = _section(role, "autoscaling").get("maxReplicas", role.get("replicas", 1))
        if type(least) is int and type(most) is int and least > most:
            yield path, f"is more than the role's {most} replicas"


def _rollout_problems(written: Written) -> Iterator[Problem]:
    """Report keys that do not go with the chosen type of rollout."""
    if _section(written, "rolloutStrategy").get("type") == "RoleRollingUpdate":
        if written.get("recoveryPolicy") == "ServingGroupRecreate":
            yield ("recoveryPolicy",), "ServingGroupRecreate cannot go with RoleRollingUpdate"
        return
    for index, role in entries(written, "roles"):
        for key in ROLLING_UPDATE_KEYS:
            if key in role:
                yield ("roles", index, key), "needs rolloutStrategy.type: RoleRollingUpdate"


def _sleep_problems(written: Written) -> Iterator[Problem]:
    """Report what keeps a model from sleeping: each group must be one built-in engine process."""
    if written.get("sleep") is not True:
        return
    if _section(written, "autoscaling").get("minReplicas") != 0:
        yield ("sleep",), "needs autoscaling with minReplicas: 0"
    if _section(written, "rolloutStrategy").get("type") == "RoleRollingUpdate":
        yield ("rolloutStrategy", "type"), "cannot be RoleRollingUpdate with `sleep`"
    if len(_roles_by_name(written)) > 1:
        yield ("roles",), "should be one role with `sleep`"
    for index, role in entries(written, "roles"):
        for path, why in _sleeping_role_problems(role):
            yield ("roles", index, *path), f"cannot go with `sleep`: {why}"


def _sleeping_role_problems(role: Written) -> Iterator[Problem]:
    if role.get("command"):
        yield ("command",), "only the built-in engines can sleep"
    if role.get("workerReplicas"):
        yield ("workerReplicas",), "an engine that sleeps has all its GPUs on one node"
    if role.get("replicas", 1) != 1:
        yield ("replicas",), "the model's own autoscaling counts its engines"
    if role.get("autoscaling"):
        yield ("autoscaling",), "the model's own autoscaling counts its engines"
    gpus = _section(role, "resources").get("gpus")
    if isinstance(gpus, float) and 0 < gpus < 1:
        yield ("resources", "gpus"), "an engine that is awake has whole GPUs"


def _roles_by_name(written: Written) -> dict[str, Written]:
    if "roles" not in written:
        return {"server": {}}
    return {str(role.get("name") or "server"): role for _, role in entries(written, "roles")}


def _section(written: Written, key: str) -> Mapping[str, Any]:
    """Return the mapping under `key`, or an empty one if something else is there."""
    section = written.get(key)
    return section if isinstance(section, Mapping) else {}
