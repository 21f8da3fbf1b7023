"""A damaged config is either refused with the path of each error, or safe for the Fleet to use."""

import contextlib
import json
import re

import msgspec
import yaml

from serving.config.file import IMPORT_PATHS, ConfigError, parse_args, read_app
from serving.config.show import differences, effective
from serving.fleet.preview import preview
from serving.fleet.publisher import Publisher
from serving.fleet.state import FleetState
from serving.plan.planner import plan
from tests.fuzz.budget import draws
from tests.fuzz.mutations import ODD_BYTES, documents, garbled, mutated

[ARGS] = documents("args.yaml")
YAML = (*ODD_BYTES, *b"&a ,*a,<<: ,? ,!!set ,!!binary ,!!int ,---\n,|".split(b","))
SMALL = {"models": [{"name": "chat", "roles": [{"command": ["a", 1], "env": {"A": 1}}]}]}
FILE = {
    "http_options": {"host": "127.0.0.1", "port": 8000},
    "applications": [
        {"name": "a", "route_prefix": "/", "import_path": IMPORT_PATHS[0], "args": SMALL}
        | {"deployments": [{"name": "Router", "num_replicas": 1}]}
    ],
}


def put_to_use(args, config, before):
    """Apply a config as the Fleet would, up to the point where it would call Ray."""
    json.dumps([args, effective(config)], allow_nan=False)
    state = FleetState("deploy", ARGS)
    state.configure(ARGS, before, now=0)
    json.dumps(
        [differences(before, config), preview(state, config, {}, now=1)], ensure_ascii=False
    ).encode()
    state.configure(args, config, now=1)
    for action in plan(state.servings.values(), {}, set(), 2):
        action.apply(2)
    Publisher().publish(config, state)
    kept = FleetState.decode(msgspec.json.encode(state))
    assert effective(parse_args(kept.args)) == effective(config)


def test_mutated_args_are_refused_or_usable(case):
    before = parse_args(ARGS)
    accepted = 0
    for draw in draws(200):
        with case(args := mutated(ARGS, draw)):
            try:
                config = parse_args(args)
            except ConfigError as error:
                assert all(re.match(r".+: .", p, re.DOTALL) for p in error.problems), error
                continue
            accepted += 1
            put_to_use(args, config, before)
    assert accepted > 10


def test_damaged_files_are_refused_or_read(case, tmp_path):
    clean = yaml.safe_dump(FILE).encode()
    file = tmp_path / "app.yaml"
    for draw in draws(300):
        damaged = yaml.safe_dump(mutated(FILE, draw), sort_keys=False).encode()
        data = draw.choice([garbled(clean, draw, YAML), damaged])
        file.write_bytes(data)
        with case(data), contextlib.suppress(ConfigError):
            effective(read_app(file).config)
