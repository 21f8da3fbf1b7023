"""Validation of a job's input, and the order of its lines."""

import itertools
import json
import math

import pytest

from router.batches.plan import MAX_PROBLEMS, QUICK_BYTES, LineReader, Rules, make_plan
from tests.router.batches.app import COMPLETIONS, jsonl, line, numbered

RULES = Rules(COMPLETIONS, math.inf, math.inf)
CLEAN = "".join(
    json.dumps({"custom_id": name, "body": {"prompt": f"é\u2028😀 {name}"}}, ensure_ascii=False)
    + "\n"
    for name in "abc"
)


@pytest.fixture
def read(tmp_path):
    async def read(data, rules=RULES):
        """Return a file's lines in the order in which they would run, or its problems."""
        paths = tmp_path / "input", tmp_path / "index"
        paths[0].write_bytes(data)
        plan = await make_plan(*paths, rules)
        if plan.problems:
            return [(problem.line, problem.code) for problem in plan.problems]
        reader = LineReader(*paths, plan.encoding)
        lines = [reader.read(place)[1] for place in range(plan.lines)]
        reader.close()
        return [(each.custom_id, json.loads(bytes(each.body["prompt"]))) for each in lines]

    return read


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        ("\n" + CLEAN.replace("\n", "\n \t\n\n")).encode(),
        CLEAN.rstrip().encode(),
        CLEAN.replace("\n", "\n\ufeff").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
    ],
)
async def test_a_file_reads_the_same_however_it_was_saved(read, data):
    assert await read(data) == [(name, f"é\u2028😀 {name}") for name in "abc"]


async def test_each_problem_is_given_with_its_line(read):
    lines = [
        line("a"),
        "",
        line("b")[:-3],
        line("a"),
        '{"body": {}}',
        line("c", "/v1/embeddings"),
        line("d", model="other"),
        line("e").replace("POST", "GET"),
        "[]",
    ]
    assert await read(jsonl(lines) + b'{"custom_id": "\xe9", "body": {}}') == [
        (3, "invalid_json_line"),
        (4, "duplicate_custom_id"),
        (5, "invalid_request"),
        (6, "mismatched_endpoint"),
        (7, "mismatched_model"),
        (8, "invalid_request"),
        (9, "invalid_request"),
        (10, "invalid_encoding"),
    ]
    assert await read(b" \n") == await read(b"") == [(None, "empty_file")]
    assert len(await read(b"x\n" * 1000)) == MAX_PROBLEMS
    assert await read(b'{"body": {"a": ' + b"[" * 100_000) == [(1, "invalid_json_line")]


async def test_validation_stops_at_a_limit(read):
    assert len(await read(numbered(3), RULES._replace(max_lines=3))) == 3
    assert await read(numbered(9), RULES._replace(max_lines=3)) == [(4, "too_many_lines")]
    data = jsonl([line("a"), line("b", prompt="x" * 999)])
    assert await read(data, RULES._replace(max_line_bytes=200)) == [(2, "too_long_line")]


async def test_half_an_emoji_is_mended_as_in_any_request(read):
    assert await read(jsonl([line("a", prompt="\ud83d")])) == [("a", "\ufffd")]


@pytest.mark.slow
async def test_a_large_file_is_ordered_so_that_lines_that_begin_alike_are_together(read):
    prompts = [f"{n % 3}" * 200 + f"{n % 2}" * 2000 + str(n) for n in range(120)]
    data = jsonl(line(n, prompt=prompt) for n, prompt in enumerate(prompts))
    assert len(data) > QUICK_BYTES
    ordered = [prompt for _, prompt in await read(data)]
    assert sorted(ordered) == sorted(prompts)
    for length, groups in ((200, 3), (2200, 6)):
        changes = [a[:length] != b[:length] for a, b in itertools.pairwise(ordered)]
        assert sum(changes) == groups - 1
