"""`vllm serve`, for either build.

The `vllm` command looks up a distribution named `vllm`, which the community CPU build is not, and
`vllm.entrypoints.openai.api_server` cannot run a headless worker. So this calls the subcommand.
"""

import argparse
import os
import sys

from serving.replica.guard import KEY_VARIABLE, Guard


def parse(argv: list[str]) -> argparse.Namespace:
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser, serve = FlexibleArgumentParser(prog="vllm"), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    args: argparse.Namespace = parser.parse_args(["serve", *argv])
    serve.validate(args)
    guard(args)
    return args


def guard(args: argparse.Namespace) -> None:
    if not os.environ.get(KEY_VARIABLE):
        return
    if int(os.environ.get("VLLM_USE_RUST_FRONTEND", "0")):
        sys.exit("VLLM_USE_RUST_FRONTEND cannot be used: it cannot run the guard on this engine")
    # The last is the outermost.
    args.middleware = [*args.middleware, f"{Guard.__module__}.{Guard.__name__}"]


def main() -> None:
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.serve.utils.api_utils import cli_env_setup
    from vllm.logger import configure_logging_from_args

    cli_env_setup()
    args = parse(sys.argv[1:])
    configure_logging_from_args(args)
    ServeSubcommand.cmd(args)


if __name__ == "__main__":
    main()
