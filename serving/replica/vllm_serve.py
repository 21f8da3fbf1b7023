"""`vllm serve`, for either build.

The `vllm` command looks up a distribution named `vllm`, which the community CPU build is not, and
`vllm.entrypoints.openai.api_server` cannot run a headless worker. So this calls the subcommand.
"""

import argparse
import importlib.util
import ipaddress
import os
import sys

from serving.replica.guard import KEY_VARIABLE, Guard
from serving.replica.mends import Mends


def parse(argv: list[str]) -> argparse.Namespace:
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser, serve = FlexibleArgumentParser(prog="vllm"), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    args: argparse.Namespace = parser.parse_args(["serve", *argv])
    serve.validate(args)
    args.middleware = [_path_of(Mends), *args.middleware]
    guard(args)
    return args


def guard(args: argparse.Namespace) -> None:
    if not os.environ.get(KEY_VARIABLE):
        return
    if int(os.environ.get("VLLM_USE_RUST_FRONTEND", "0")):
        sys.exit("VLLM_USE_RUST_FRONTEND cannot be used: it cannot run the guard on this engine")
    # The last is the outermost.
    args.middleware = [*args.middleware, _path_of(Guard)]


def interfaces(address: str) -> dict[str, str]:
    """Where torch is to listen. Left alone, Gloo takes the address of the host's name, which on
    Debian no other node can reach, and NCCL takes an outside one even for a single node.
    """
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        if address in {entry.address for entry in entries}:
            alone = ipaddress.ip_address(address).is_loopback
            # Between nodes, NCCL knows best which network is the fast one.
            return {"GLOO_SOCKET_IFNAME": name} | ({"NCCL_SOCKET_IFNAME": name} if alone else {})
    return {}


def leave_threads_to_vllm() -> None:
    """It loads weights on many threads and serves on one, but only if the variable is absent."""
    if os.environ.get("OMP_NUM_THREADS") == "":
        del os.environ["OMP_NUM_THREADS"]


def _path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def main() -> None:
    if not importlib.util.find_spec("vllm"):
        sys.exit(f"vLLM is not installed for {sys.executable}; see Sluice's docs/start.md")
    leave_threads_to_vllm()  # before torch is imported

    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.serve.utils.api_utils import cli_env_setup
    from vllm.logger import configure_logging_from_args

    for name, value in interfaces(os.environ.get("VLLM_HOST_IP", "")).items():
        os.environ.setdefault(name, value)
    cli_env_setup()
    args = parse(sys.argv[1:])
    configure_logging_from_args(args)
    ServeSubcommand.cmd(args)


if __name__ == "__main__":
    main()
