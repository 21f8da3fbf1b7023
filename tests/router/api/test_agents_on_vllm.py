"""The real coding agents against real vLLM, which must take their requests as they are."""

import pytest

from tests.engines import VLLM, backend_at, running
from tests.router.agents import ClaudeCode, Codex, path_of, run_turn

pytestmark = [pytest.mark.vllm, pytest.mark.long]

# Two layers of random weights read an agent's long prompt quickly. They write only nonsense.
FLAGS = (
    *("--load-format", "dummy", "--max-model-len", "32768"),
    *("--hf-overrides", '{"num_hidden_layers": 2, "max_position_embeddings": 32768}'),
    *("--override-generation-config", '{"max_new_tokens": 4}'),
    *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
)


@pytest.fixture(scope="module")
def engine():
    path_of(ClaudeCode()), path_of(Codex())
    with running(VLLM, *FLAGS) as url:
        yield backend_at(url)


@pytest.mark.parametrize("agent", [ClaudeCode(), Codex()], ids=["claude", "codex"])
async def test_vllm_answers_an_agent_and_finds_its_prompt_cached(rig, engine, agent, tmp_path):
    await rig.start(engine, aliases=[{"name": "claude-*", "targets": [{"model": "chat"}]}])
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        _, output = await run_turn(agent, rig.url, "key", tmp_path / name)
    await rig.at_rest()
    ended = {s.labels["outcome"]: s.value for s in await rig.samples("requests_total") if s.value}
    assert ended.keys() == {"completed"}, output
    assert await rig.metric("cached_tokens_total") > await rig.metric("input_tokens_total") / 4
