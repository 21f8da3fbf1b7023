"""One model: a ModelServing, or a list of servers that someone else runs."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, ValidationInfo, field_validator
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
)
from router.config.routing import Name, Objective
from router.config.secrets import EnvValue
from router.flow.config import FlowControl, TokenWeights
from serving.config.role import BUDGET_KEYS, Autoscaling, Role, RolloutStrategy, Scalable
from serving.plugins.ref import PluginRef

KEYS_FOR_ENDPOINTS = {
    "name",
    "model",
    "endpoints",
    "apiKey",
    "stallTimeout",
    "flowControl",
    "objectives",
    "tokenWeights",
}


def _base_url(url: str) -> str:
    parts = urlsplit(url.strip())
    if (
        parts.scheme not in ("http", "https")
        or not parts.hostname
        or parts.query
        or parts.port == 0
    ):
        raise ValueError("should be a URL such as http://127.0.0.1:9001")
    if parts.username or parts.password:
        raise ValueError("must not hold a password, which status would show; use apiKey")
    # OpenAI clients are given the address with /v1, so that is how people have it to hand.
    return parts.geturl().rstrip("/").removesuffix("/v1")


class Adapter(Settings):
    name: Name
    """What clients send as `model`."""
    source: Annotated[str, Field(min_length=1)]
    """A Hugging Face name, or a path on every node."""


class GangPolicy(Settings):
    min_role_replicas: dict[str, Count] = {}
    """By role, the fewest that a group can start with. Default: its `replicas` or `minReplicas`."""


class TopologyPolicy(Settings):
    """Keeps replicas on nodes that have the same value of one Ray node label."""

    highest_tier_name: Annotated[str, Field(min_length=1)]
    """The label."""
    mode: Literal["hard", "soft"] = "hard"
    """`soft` goes across its values when no single one has room."""


class NetworkTopology(Settings):
    group_policy: TopologyPolicy | None = None
    """For a whole group."""
    role_policy: TopologyPolicy | None = None
    """For an entry and its workers."""


class Model(Scalable):
    name: Name
    """What clients send as `model`."""
    model: Annotated[str, Field(min_length=1)] | None = None
    """What vLLM loads. For `endpoints` and `command`, what that server calls it, if not `name`."""
    adapters: list[Adapter] = []
    """[LoRA adapters](fleet.md#adapters)."""
    roles: Annotated[list[Role], Field(min_length=1)] = [Role()]
    """Each group has every one. Default: one vLLM role, `server`."""
    plugins: list[PluginRef] = []
    """[Launch plugins](fleet.md#launch-plugins), in order."""
    gang_policy: GangPolicy = GangPolicy()
    """What must be [placed](fleet.md#placement) together."""
    network_topology: NetworkTopology = NetworkTopology()
    """What must be placed close together."""
    rollout_strategy: RolloutStrategy = RolloutStrategy()
    """How a new revision is [rolled out](fleet.md#rollouts)."""
    recovery_policy: Literal["RoleRecreate", "ServingGroupRecreate", "None"] = "RoleRecreate"
    """What [restarts](fleet.md#recovery) when a process fails."""
    restart_grace_period_seconds: Duration = 0.0
    """How long a failed process may try to recover alone."""
    startup_timeout: TimeLimit = 1800.0
    """For an engine to download its model and be ready, and for a new revision to be placed."""
    drain_timeout: TimeLimit = 600.0
    """For a leaving engine to finish its requests."""
    stall_timeout: TimeLimit = 60.0
    """A busy engine with no progress for this long [has
    hung](fleet.md#engines-that-look-healthy)."""
    endpoints: Annotated[
        list[Annotated[str, AfterValidator(_base_url)]] | None, Field(min_length=1)
    ] = None
    """URLs of servers that someone else runs, in place of all the keys that launch engines."""
    api_key: EnvValue | None = Field(default=None, repr=False)
    """The bearer token for `endpoints`."""
    flow_control: FlowControl = FlowControl()
    """Overrides the top level's, key by key."""
    objectives: list[Objective] = []
    """Override the top level's, by name."""
    token_weights: TokenWeights = TokenWeights()
    """Against tenants' [limits](limits.md)."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterator[Problem]:
        yield from super().conflicts(written)
        yield from repeats(written, "objectives")
        if "endpoints" in written:
            for key in map(to_camel, cls.model_fields):
                if key in written and key not in KEYS_FOR_ENDPOINTS:
                    yield (key,), "has no effect with `endpoints`, which Sluice does not launch"
        else:
            for rule in (_way_to_serve, _role_names, _scopes, _gang, _rollout):
                yield from rule(written)

    @field_validator("roles")
    @classmethod
    def _follow_its_autoscaling(cls, roles: list[Role], info: ValidationInfo) -> list[Role]:
        scaling = info.data.get("autoscaling")
        return [_scaled_like(scaling, role) for role in roles] if scaling else roles

    @property
    def autoscaled(self) -> bool:
        return any(part.autoscaling for part in (self, *self.roles))

    @property
    def rolls_by_role(self) -> bool:
        return self.rollout_strategy.type == "RoleRollingUpdate"

    @property
    def served_name(self) -> str:
        """What a server that we did not name ourselves is taken to call the model."""
        return self.model or self.name


def _scaled_like(model: Autoscaling, role: Role) -> Role:
    """A role's bounds are its own. What else it leaves unset is the model's."""
    if not (own := role.autoscaling):
        return role
    keys = model.model_fields_set - own.model_fields_set - {"min_replicas", "max_replicas"}
    values = dict(own) | {key: getattr(model, key) for key in keys}
    # They do not count as set, or a rollback would write them into the role.
    inherited = Autoscaling.model_construct(own.model_fields_set, **values)
    return role.model_copy(update={"autoscaling": inherited})


def _roles(written: Written) -> dict[str, Written]:
    if "roles" not in written:
        return {"server": {}}
    return {str(role.get("name") or "server"): role for _, role in entries(written, "roles")}


def _section(written: Written, key: str) -> Mapping[str, Any]:
    section = written.get(key)
    return section if isinstance(section, Mapping) else {}


def _way_to_serve(written: Written) -> Iterator[Problem]:
    roles = _roles(written).values()
    vllm = any(role.get("engine") in (None, "vllm") and not role.get("command") for role in roles)
    if vllm and "model" not in written:
        yield ("model",), "is required: what vLLM should load (or give `endpoints` or a `command`)"
    if "apiKey" in written:
        yield ("apiKey",), "has no effect without `endpoints`"


def _role_names(written: Written) -> Iterator[Problem]:
    named = [{"name": role.get("name") or "server"} for _, role in entries(written, "roles")]
    yield from repeats({"roles": named}, "roles")
    if len(_roles(written).keys() & {"prefill", "decode"}) == 1:
        yield ("roles",), "a role named prefill needs one named decode, and the other way round"


def _scopes(written: Written) -> Iterator[Problem]:
    roles = _roles(written)
    for index, plugin in entries(written, "plugins"):
        scoped = _section(plugin, "scope").get("roles")
        for position, name in enumerate(scoped if isinstance(scoped, list) else ()):
            if str(name) not in roles:
                path = ("plugins", index, "scope", "roles", position)
                yield path, f"there is no role {name!r}; {suggest(name, roles)}"


def _gang(written: Written) -> Iterator[Problem]:
    roles = _roles(written)
    for name, least in _section(_section(written, "gangPolicy"), "minRoleReplicas").items():
        path = ("gangPolicy", "minRoleReplicas", str(name))
        if name not in roles:
            yield path, f"there is no role {name!r}; {suggest(name, roles)}"
            continue
        count = _section(roles[name], "autoscaling").get(
            "maxReplicas", roles[name].get("replicas", 1)
        )
        if type(least) is type(count) is int and least > count:
            yield path, f"is more than the role's {count} replicas"


def _rollout(written: Written) -> Iterator[Problem]:
    if _section(written, "rolloutStrategy").get("type") == "RoleRollingUpdate":
        if written.get("recoveryPolicy") == "ServingGroupRecreate":
            yield ("recoveryPolicy",), "ServingGroupRecreate cannot go with RoleRollingUpdate"
        return
    for index, role in entries(written, "roles"):
        for key in BUDGET_KEYS:
            if key in role:
                yield ("roles", index, key), "needs rolloutStrategy.type: RoleRollingUpdate"
