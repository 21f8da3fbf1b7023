"""Every use that Sluice makes of Ray's private or unstable API.

Each use says why it is needed, and when it can be removed. `tests/router/test_ray_compat.py` fails
when Ray changes one of them, or when another module reaches past Ray's stable API. To move to a new
Ray, start here. A function blocks unless it is `async`.
"""

import asyncio
import contextlib
import hashlib
import inspect
import json
import operator
import os
import tempfile
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray._common.tls_utils import add_port_to_grpc_server
from ray._private import services as ray_services
from ray._private import state as ray_state
from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
from ray.core.generated import autoscaler_pb2
from ray.experimental import internal_kv
from ray.serve import context as serve_context
from ray.serve._private import replica as serve_replica
from ray.serve._private.common import DeploymentID, ReplicaID
from ray.serve._private.direct_ingress_http_util import ASGIDIReceiveProxy
from ray.serve.schema import ServeDeploySchema
from ray.util.placement_group import PlacementGroup, placement_group_table
from starlette.types import ASGIApp

from router.acceptor import Acceptor, ProtocolFactory

LOOPBACK = "127.0.0.1"
GCS_TIMEOUT = 10  # seconds, for a call to Ray's control store

ON_THE_HEAD = {"node:__internal_head__": 0.001}
"""The `resources` that put an actor on the head node.

Why: only this internal resource marks the head.
Remove when: Ray gives the head node a public label.
"""

USUAL_PRIORITY_ENV = {"RAY_worker_niceness": "0"}
"""The variable that gives an actor, and those that it starts, the usual share of a busy CPU.

Why: at Ray's niceness of 15, any other busy process starves the relay.
Remove when: that is an option of an actor.
"""

ONE_THREAD_ENV = {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0"}
"""The variable that runs a deployment's code on Serve's own event loop.

Why: it saves a hop between threads for every chunk. It suits code that never blocks.
Remove when: that is Serve's default, or an option of a deployment.
"""


# What Serve knows of an application


@dataclass(frozen=True, slots=True)
class AppStatus:
    """The state of a Serve application, and the names of its deployments."""

    running: bool  # it is fully deployed, and healthy
    deleting: bool
    deployments: frozenset[str]


def app_status(app: str) -> AppStatus | None:
    """Return an application's status, or None if Serve has no such application.

    Why: `serve.status` is an alpha API.
    Remove when: it is stable.
    """
    found = serve.status().applications.get(app)
    if found is None:
        return None
    return AppStatus(
        running=found.status == "RUNNING",
        deleting=found.status == "DELETING",
        deployments=frozenset(found.deployments),
    )


def app_name() -> str:
    """Return the name of the application that this Serve replica belongs to.

    Why: `serve.get_replica_context` is a developer API, which any release may change.
    Remove when: it is stable.
    """
    return serve.get_replica_context().app_name


def replica_name() -> str:
    """Return this Serve replica's name, as `live_replicas` gives it.

    Why: `serve.get_replica_context` is a developer API, which any release may change.
    Remove when: it is stable.
    """
    return serve.get_replica_context().replica_id.unique_id


def live_replicas(app: str, deployment: str) -> set[str]:
    """Return the names of a deployment's replicas, including those that start or stop.

    Why: `serve.status` only counts them, so this reads the names that Serve gives its actors.
    Remove when: a stable API lists a deployment's replicas.
    """
    actors: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    names = (actor["name"] for actor in actors)
    replicas = (ReplicaID.from_full_id_str(n) for n in names if ReplicaID.is_full_id_str(n))
    wanted = DeploymentID(deployment, app)
    return {replica.unique_id for replica in replicas if replica.deployment_id == wanted}


def forget_controller() -> None:
    """Make the next call to Serve look its controller up afresh.

    Why: Serve keeps the handle of a controller that has died, so every later call would fail.
    Remove when: `serve.status` finds a new controller by itself.
    """
    serve_context._disconnect()


def http_host() -> str:
    """Return the address on which Serve listens for HTTP.

    Why: only Serve's private client knows it. Our config does not, since Serve may have been
    started from another file.
    Remove when: Serve's public API gives its HTTP options.
    """
    client: Any = serve_context._get_global_client()
    return str(client.http_config.host)


def has_proxies() -> bool:
    """Return whether Serve runs proxies, which it does unless its `proxy_location` is `Disabled`.

    Why: only Serve's controller knows, since Serve may have been started from another file.
    Remove when: Serve's public API gives its proxies' location.
    """
    client: Any = serve_context._get_global_client()
    return bool(ray.get(client._controller.get_proxy_location.remote()) != "Disabled")


@dataclass(frozen=True, slots=True)
class UnproxiedHttp:
    """Serve's `http_options`, on a cluster where no proxy acts on them."""

    folder: Path  # for this app's Unix sockets on this node; it has yet to be made
    host: str
    port: int
    root_path: str
    keep_alive_timeout_s: float
    request_timeout_s: float | None
    ssl_certfile: str | None
    ssl_keyfile: str | None
    ssl_keyfile_password: str | None = field(repr=False)
    ssl_ca_certs: str | None


def unproxied_http() -> UnproxiedHttp | None:
    """Return what a replica needs to open Serve's HTTP port itself, or None if it should not.

    Why: only Serve's private client has the options, and only Ray's private node has its folder.
    Remove when: stable APIs give both.
    """
    client: Any = serve_context._get_global_client()
    http = client.http_config
    if has_proxies() or not http.host:
        return None
    node: Any = ray._private.worker._global_node
    # With a file's name, it is no longer than Ray's `sockets/plasma_store`, and so fits a socket.
    name = hashlib.sha256(f"{app_name()}:{http.port}".encode()).hexdigest()[:7]
    options = {each.name: getattr(http, each.name) for each in fields(UnproxiedHttp)[1:]}
    return UnproxiedHttp(Path(node.get_session_dir_path(), f"port-{name}"), **options)


def route_prefix() -> str | None:
    """Return the current route prefix of the application whose ingress this Serve replica is.

    Why: a replica is told it only through the requests that a proxy sends.
    Remove when: the replica's context has it.
    """
    prefix: str | None = _this_replica()._route_prefix
    return prefix


def _this_replica() -> Any:
    """Return Serve's own object for this replica.

    Why: Serve gives a deployment no handle on it.
    Remove when: `route_prefix` and `before_stopping` are removed.
    """
    worker: Any = ray._private.worker.global_worker
    return worker.actors[worker.actor_id]._replica_impl


def data_path() -> str:
    """Return how HTTP reaches a gateway: `own-port`, `haproxy`, `direct-ingress` or `proxy`.

    Why: that is settled when Serve's controller starts, perhaps by another application, and shows
    only in the variables that a replica inherits.
    Remove when: Serve reports it, or has only one way.
    """

    def is_on(variable: str) -> bool:
        return os.environ.get(variable) == "1"

    if not has_proxies():
        return "own-port"
    if is_on("RAY_SERVE_ENABLE_HA_PROXY"):
        return "haproxy"
    if is_on("RAY_SERVE_ENABLE_DIRECT_INGRESS") or is_on("RAY_SERVE_THROUGHPUT_OPTIMIZED"):
        return "direct-ingress"
    return "proxy"


# How `sluice serve` runs a config file


@dataclass(frozen=True, slots=True)
class ServeApp:
    """One of the applications on a cluster."""

    route_prefix: str | None
    running: bool
    failure: str | None  # why its deploy failed


@contextlib.contextmanager
def no_cloud_lookups() -> Iterator[None]:
    """Keep the dashboard of a cluster that starts in this block from asking metadata servers.

    Why: even with usage reports and the dashboard off, its process asks which cloud it is on,
    unless its home has a `ray_bootstrap_config.yaml`. So it alone is given such a home.
    Remove when: Ray asks only if usage reports are on.
    """
    start = ray_services.start_api_server

    def start_in_another_home(*arguments: Any, **options: Any) -> Any:
        real_home = Path.home()
        session = inspect.signature(start).bind(*arguments, **options).arguments["session_dir"]
        home = Path(tempfile.mkdtemp(prefix="dashboard-", dir=session))
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        for shared in (".ray", ".local"):  # Ray's token, and what `pip install --user` installed
            (home / shared).symlink_to(real_home / shared)
        os.environ["HOME"] = str(home)
        try:
            return start(*arguments, **options)
        finally:
            os.environ["HOME"] = str(real_home)

    ray_services.start_api_server = start_in_another_home
    try:
        yield
    finally:
        ray_services.start_api_server = start


def check_serve_config(document: Mapping[str, Any]) -> None:
    """Raise pydantic's ValidationError if Serve would not take this config file.

    Why: the schema of the file is not a stable class.
    Remove when: it is.
    """
    ServeDeploySchema.model_validate(document)


def serve_is_running() -> bool:
    """Return whether the cluster has a Serve controller.

    Why: `serve.status` is the same for no Serve as for one with no applications.
    Remove when: a stable API tells them apart.
    """
    return serve_context._get_global_client(raise_if_no_controller_running=False) is not None


def start_serve(document: Mapping[str, Any]) -> None:
    """Start Serve with the options of a config file.

    Why: only Serve's command line reads these options from a file.
    Remove when: Serve has a stable function that runs a file.
    """
    config = ServeDeploySchema.model_validate(document)
    serve.start(
        proxy_location=config.proxy_location,
        http_options=config.http_options.model_dump(),
        grpc_options=config.grpc_options.model_dump(),
        logging_config=config.logging_config or {"log_level": "WARNING"},  # or it buries Sluice's
        tracing_config=config.tracing_config,
        controller_options=config.controller_options,
    )


def serve_apps() -> dict[str, ServeApp]:
    """Return the cluster's applications, by name.

    Why: `serve.status` is an alpha API, and gives no route prefix.
    Remove when: a stable API gives both.
    """
    client: Any = serve_context._get_global_client()
    return {
        name: ServeApp(
            route_prefix=app["route_prefix"],
            running=app["status"] == "RUNNING",
            failure=_deploy_failure(app) if app["status"] == "DEPLOY_FAILED" else None,
        )
        for name, app in client.get_serve_details()["applications"].items()
    }


def _deploy_failure(app: Mapping[str, Any]) -> str:
    """Return Serve's reasons for an application's failed deploy.

    Why: they are spread over the unstable details that `serve_apps` reads.
    Remove when: that is removed.
    """
    failed = [each for each in app["deployments"].values() if each["status"] == "DEPLOY_FAILED"]
    return "\n".join(each["message"] for each in failed or [app]) or "Serve gives no reason"


def deploy_beside_others(document: Mapping[str, Any]) -> None:
    """Deploy the applications of a config file, and keep those that came from other files.

    Why: Serve takes only a whole cluster's config, and deletes what that leaves out.
    Remove when: Serve can deploy one application from its config.
    """
    ours = ServeDeploySchema.model_validate(document)
    rest = _config_without({app.name for app in ours.applications})
    for app in ours.applications:  # or the file's logging would be given to the others too
        app.logging_config = app.logging_config or ours.logging_config
    base = rest if rest.applications else ours
    client: Any = serve_context._get_global_client()
    client.deploy_apps(
        base.model_copy(update={"applications": [*rest.applications, *ours.applications]})
    )


def remove_apps(names: Collection[str]) -> None:
    """Begin to delete these applications, which came from a config file.

    Why: `serve.delete` leaves them in Serve's saved config, from which a new controller would
    deploy them again.
    Remove when: it takes them out.
    """
    client: Any = serve_context._get_global_client()
    client.deploy_apps(_config_without(names))


def _config_without(names: Collection[str]) -> ServeDeploySchema:
    """Return the cluster's config of applications, less those with these names.

    Why: only the controller has the config whole.
    Remove when: `deploy_beside_others` and `remove_apps` are removed.
    """
    client: Any = serve_context._get_global_client()
    details = client.get_serve_details()
    saved = ray.get(client._controller.get_app_configs.remote())  # `details` hides their secrets
    kept = [
        saved[name]
        for name, app in details["applications"].items()
        if name in saved and name not in names
        if app["source"] == "declarative" and app["status"] != "DELETING"
    ]
    return ServeDeploySchema(
        applications=kept,
        target_capacity=details.get("target_capacity"),
        config_id=details.get("applied_config_id"),
    )


def stop_serve(timeout: float) -> None:
    """Shut Serve down, and wait up to `timeout` seconds for its applications to drain.

    Why: `serve.shutdown` always gives up after 30 seconds.
    Remove when: it takes a timeout.
    """
    if client := serve_context._get_global_client(raise_if_no_controller_running=False):
        client.shutdown(timeout_s=timeout)


# How a Serve replica starts and stops


class Ingress:
    """The base of a deployment whose HTTP application is built once its replica is running.

    Why: `serve.ingress(app)` wants the application before there is a replica, and ours needs the
    replica's own router. Serve offers only a method with a special name for building it later.
    Remove when: Serve has an ordinary hook for that.
    """

    async def __serve_build_asgi_app__(self) -> ASGIApp:
        app = await self._start_http_app()
        accept_eagerly()
        read_bodies_on_demand()
        return app

    async def _start_http_app(self) -> ASGIApp:
        """Start whatever the HTTP application needs, and return the application."""
        raise NotImplementedError


def read_bodies_on_demand() -> None:
    """Have this Serve replica read a request's body only as fast as its application takes it.

    The replica must run with `ONE_THREAD_ENV`.

    Why: to notice a disconnect, Serve reads the whole of every body into an unbounded queue, past
    any budget for uploads.
    Remove when: Serve bounds that queue.
    """

    class BoundedReceiveProxy(ASGIDIReceiveProxy):
        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            self._queue = asyncio.Queue(maxsize=1)

    serve_replica.ASGIDIReceiveProxy = BoundedReceiveProxy  # type: ignore[attr-defined,assignment]


def keep_to_loopback() -> None:
    """Keep this Serve replica's gRPC port on loopback, if the rest of its Ray node is there.

    Call it in a deployment's constructor, which runs before Serve opens the port.

    Why: Serve opens the port, which other deployments call, on every address. The callers only ever
    use the node's own address.
    Remove when: Serve binds the node's address, or has a setting for it.
    """

    def add_port_on_loopback(server: Any, address: str) -> int:
        port: int = add_port_to_grpc_server(server, address.replace("[::]", LOOPBACK))
        return port

    if ray.util.get_node_ip_address() == LOOPBACK:
        serve_replica.add_port_to_grpc_server = add_port_on_loopback  # type: ignore[attr-defined]


def before_stopping(prepare: Callable[[], Awaitable[None]]) -> None:
    """Have Serve wait for `prepare` when it stops this replica, which meanwhile serves as before.

    Why: Serve's only hook is `__del__`, which it calls after every request has ended. A queued
    request might never end unless we reject it first.
    Remove when: Serve has a hook for the start of a replica's shutdown.
    """
    replica = _this_replica()
    stop = replica._perform_graceful_shutdown

    async def prepare_and_stop() -> None:
        await prepare()
        await stop()

    replica._perform_graceful_shutdown = prepare_and_stop


def close_proxies_last() -> None:
    """Make Serve's shutdown keep its proxies until every deployment has stopped.

    This patches Serve's controller, which other applications on the cluster share.

    Why: Serve kills its proxies first, and with them every answer that is on its way out.
    Remove when: Serve stops its deployments before its proxies.
    """

    def patch(controller: Any) -> None:  # nested, so that Ray sends the controller its code
        def shutdown() -> None:  # the controller calls it again and again, until all has stopped
            if controller.deployment_state_manager.is_ready_for_shutdown():
                type(proxies).shutdown(proxies)

        if proxies := controller.proxy_state_manager:
            proxies.shutdown = shutdown

    client: Any = serve_context._get_global_client()
    client._controller.__ray_call__.remote(patch)


# The cluster's nodes, and its autoscaler. Only the Fleet needs the autoscaler's modules, so they
# are imported where they are used, and no other actor's start pays for them.


@dataclass(frozen=True, slots=True)
class RayNode:
    """A live node of the Ray cluster."""

    id: str
    address: str
    resources: Mapping[str, float]
    free: Mapping[str, float]  # a resource that is used up is left out
    labels: dict[str, str]
    draining: bool  # Ray is about to remove it


def live_nodes() -> list[RayNode]:
    """Return the nodes that are alive.

    Why: Ray has no public view of each node's free resources, or of draining, so this reads the two
    private ones that Serve reads. `ray.nodes` is a developer API.
    Remove when: a stable API gives all three.
    """
    free = ray_state.available_resources_per_node()
    draining = ray_state.state.get_draining_nodes()
    return [
        RayNode(
            id=node["NodeID"],
            address=node["NodeManagerAddress"],
            resources=node["Resources"],
            free=free.get(node["NodeID"], {}),
            labels=node["Labels"],
            draining=node["NodeID"] in draining,
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def call_by_name(actor: Any, method: str, *arguments: object) -> None:
    """Call an actor's method, even one that its handle lacks. Do not wait for the result.

    Why: a handle has only the methods that the class had in the process that made it, which may be
    of an older release. Ray's way to call any other is a developer API.
    Remove when: it is stable.
    """
    actor.__ray_call__.remote(operator.methodcaller(method, *arguments))


def is_granted(group: PlacementGroup) -> bool:
    """Return whether Ray has reserved the resources of a placement group.

    Why: the group's own methods wait for the grant, and the table that merely reports it is a
    developer API.
    Remove when: a stable API gives a group's state.
    """
    return bool(placement_group_table(group).get("state") == "CREATED")


def autoscaler_interval() -> float:
    """Return the seconds between two rounds of Ray's autoscaler.

    Why: the autoscaler does not say when it has considered a placement group, so we wait for it.
    Remove when: `groups_with_no_node_coming` is removed.
    """
    from ray.autoscaler._private.constants import AUTOSCALER_UPDATE_INTERVAL_S

    return float(AUTOSCALER_UPDATE_INTERVAL_S)


def groups_with_no_node_coming(pending: Mapping[str, PlacementGroup]) -> set[str]:
    """Return the keys of the pending placement groups for which no node will be added.

    Why: only the autoscaler's internal report tells a group that waits for a node from one that
    will wait for ever.
    Remove when: a placement group's public state says that it is infeasible.
    """
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    gcs = internal_kv.internal_kv_get_gcs_client()
    if is_autoscaler_v2():
        reply = gcs.get_cluster_status(timeout_s=GCS_TIMEOUT)
        status = autoscaler_pb2.GetClusterStatusReply.FromString(reply)  # type: ignore[attr-defined]
        gangs = status.autoscaling_state.infeasible_gang_resource_requests
        infeasible = {gang.details.partition(":")[0] for gang in gangs}
        return {key for key, group in pending.items() if group.id.hex() in infeasible}
    # The older autoscaler, which also watches a cluster of fixed size, says only what it launches.
    written = gcs.internal_kv_get(DEBUG_AUTOSCALING_STATUS.encode(), None, GCS_TIMEOUT)
    report = json.loads(written or "{}").get("autoscaler_report", {})
    if report.get("pending_nodes") or report.get("pending_launches"):
        return set()
    return set(pending)


# How a Serve replica accepts connections


def accept_eagerly() -> None:
    """Give an `Acceptor` to the HTTP server that Serve is about to start on this loop.

    Why: uvloop accepts one connection in each turn of the loop, and Serve leaves the backlog at
    2,048. In a larger burst, Linux resets some of the connections that do not fit. Serve has no
    hook for its server, so this replaces the loop's `create_server`.
    Remove when: Serve lets us set the backlog, and uvloop empties it in one turn.
    """
    loop = asyncio.get_running_loop()
    create_usual_server = loop.create_server

    async def create_server(factory: ProtocolFactory, *address: Any, **options: Any) -> object:
        if options.get("sock"):
            return Acceptor(factory, options["sock"], options.get("ssl"))
        return await create_usual_server(factory, *address, **options)

    loop.create_server = create_server  # type: ignore[assignment]
