"""Runs `vllm serve` with Sluice's middleware and scheduler, on vLLM's GPU build or its CPU one.

The `vllm` command looks up a distribution named `vllm`, which the community CPU build is not, and
`vllm.entrypoints.openai.api_server` cannot run a headless worker. So this calls the subcommand.
"""

import argparse
import importlib.util
import ipaddress
import os
import sys
import tempfile

from serving.replica.guard import KEY_VARIABLE, Guard
from serving.replica.mends import Mends
from serving.replica.report_socket import SOCKET_VARIABLE
from serving.replica.router_link import RouterLink
from serving.replica.scheduler import Scheduler

CPU_WORKER_MENDS = "serving.replica.cpu_worker.CpuWorkerMends"  # only a worker is to import it
STORE_VARIABLE = "VLLM_ENABLE_RESPONSES_API_STORE"


def main() -> None:
    if not importlib.util.find_spec("vllm"):
        sys.exit(f"vLLM is not installed for {sys.executable}; see Sluice's docs/start.md")
    leave_threads_to_vllm()  # before torch is imported

    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.serve.utils.api_utils import cli_env_setup
    from vllm.logger import configure_logging_from_args

    for name, value in interface_variables(os.environ.get("VLLM_HOST_IP", "")).items():
        os.environ.setdefault(name, value)
    cli_env_setup()
    args = parse(sys.argv[1:])
    configure_logging_from_args(args)
    with tempfile.TemporaryDirectory(prefix="sluice-") as private:
        # Data-parallel ranks have a scheduler each, and a report of one would be wrong for all.
        os.environ[SOCKET_VARIABLE] = f"{private}/reports" if args.data_parallel_size == 1 else ""
        ServeSubcommand.cmd(args)


def parse(argv: list[str]) -> argparse.Namespace:
    """Parse the arguments of `vllm serve` with vLLM's own parser, and add our classes."""
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.platforms import current_platform
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser(prog="vllm")
    serve = ServeSubcommand()
    flags = serve.subparser_init(parser.add_subparsers(dest="subparser"))
    flags.add_argument("--scheduler-plugin", action=argparse.BooleanOptionalAction, default=True)
    for switch in list(flags._actions):  # `false` in a role's `engineArgs` gives `--no-flag`
        if isinstance(switch, argparse._StoreTrueAction):
            negation = f"--no-{switch.dest.replace('_', '-')}"
            flags.add_argument(negation, dest=switch.dest, action="store_false", default=False)
    args: argparse.Namespace = parser.parse_args(["serve", *argv])
    serve.validate(args)
    args.middleware = [_import_path(Mends), *args.middleware]
    if args.scheduler_plugin and not args.scheduler_cls:
        args.scheduler_cls = _import_path(Scheduler)
        args.middleware.append(_import_path(RouterLink))
    if current_platform.is_cpu() and not args.worker_extension_cls:
        args.worker_extension_cls = CPU_WORKER_MENDS
    add_guard(args)
    keep_one_response_store(args)
    return args


def keep_one_response_store(args: argparse.Namespace) -> None:
    """Run one API process if responses are stored, since each process has a store of its own."""
    if args.headless or not int(os.environ.get(STORE_VARIABLE, "0")):
        return
    if (args.api_server_count or 1) > 1:
        sys.exit(f"api-server-count must be 1 with {STORE_VARIABLE}: processes share no responses")
    args.api_server_count = 1  # by default there is one for each data-parallel rank


def add_guard(args: argparse.Namespace) -> None:
    """Add the `Guard` middleware if this engine has a key."""
    if not os.environ.get(KEY_VARIABLE):
        return
    if int(os.environ.get("VLLM_USE_RUST_FRONTEND", "0")):
        sys.exit("VLLM_USE_RUST_FRONTEND cannot be used: it cannot run the guard on this engine")
    # The last is the outermost.
    args.middleware = [*args.middleware, _import_path(Guard)]


def interface_variables(address: str) -> dict[str, str]:
    """Return the variables that make torch listen on the network interface with this address.

    Left alone, Gloo takes the address of the host's name, which on Debian no other node can reach,
    and NCCL takes an outside address even for a single node.
    """
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        if address in {entry.address for entry in entries}:
            variables = {"GLOO_SOCKET_IFNAME": name}
            # Between nodes, NCCL knows best which network is the fast one.
            if ipaddress.ip_address(address).is_loopback:
                variables["NCCL_SOCKET_IFNAME"] = name
            return variables
    return {}


def leave_threads_to_vllm() -> None:
    """Remove an empty `OMP_NUM_THREADS`, so that vLLM chooses the number of threads.

    vLLM loads weights on many threads and serves on one, but only if the variable is absent.
    """
    if os.environ.get("OMP_NUM_THREADS") == "":
        del os.environ["OMP_NUM_THREADS"]


def _import_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


if __name__ == "__main__":
    main()
