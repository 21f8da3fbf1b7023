"""Claude Code and Codex: requests of their shape, and the real programs where installed."""

import asyncio
import json
import os
import shutil
import subprocess

import pytest

from tests.router.scripted import stream

SYSTEM = "You are a coding agent. " * 200
CLAUDE_HEADERS = {"user-agent": "claude-cli/2.1.358 (external, cli)"}
CODEX_HEADERS = {"user-agent": "codex_exec/0.177.4", "originator": "codex_exec"}
CODEX_CONFIG = """
model = "chat"
model_provider = "sluice"
analytics.enabled = false

[model_providers.sluice]
name = "Sluice"
base_url = "{url}/v1"
env_key = "SLUICE_API_KEY"
"""


def claude_request(billing="cch=1;", headers=None, **fields):
    """Return the arguments for `Rig.request` of a turn that is like Claude Code's."""
    system = [f"x-anthropic-billing-header: cc_version=2.1.358; {billing}", SYSTEM]
    body = {
        "model": "chat",
        "system": [{"type": "text", "text": text} for text in system],
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
        "max_tokens": 3,
        "stream": True,
    }
    all_headers = CLAUDE_HEADERS | (headers or {})
    return {"path": "/v1/messages?beta=true", "json": body | fields, "headers": all_headers}


def codex_request(headers=None, **fields):
    """Return the arguments for `Rig.request` of a turn that is like Codex's."""
    items = [
        {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}
        for role, text in (("developer", SYSTEM), ("user", "Hello"))
    ]
    body = {"model": "chat", "input": items, "store": False, "stream": True}
    all_headers = CODEX_HEADERS | (headers or {})
    return {"path": "/v1/responses", "json": body | fields, "headers": all_headers}


def _named(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


def _message(block, delta, stop_reason):
    usage = {"input_tokens": 9, "output_tokens": 1}
    message = {"id": "m", "type": "message", "role": "assistant", "model": "served", "content": []}
    return stream(
        _named("message_start", message=message | {"usage": usage}),
        _named("content_block_start", index=0, content_block=block),
        _named("content_block_delta", index=0, delta=delta),
        _named("content_block_stop", index=0),
        _named("message_delta", delta={"stop_reason": stop_reason}, usage=usage),
        _named("message_stop"),
    )


def _response(item):
    return stream(
        _named("response.created", response={"id": "r"}),
        _named("response.output_item.done", item=item),
        _named("response.completed", response={"id": "r", "status": "completed", "output": [item]}),
    )


class ClaudeCode:
    """How to start Claude Code, and the scripts by which an engine answers it."""

    program = "claude"

    def says(self, text):
        delta = {"type": "text_delta", "text": text}
        return _message({"type": "text", "text": ""}, delta, "end_turn")

    def calls_a_tool(self):
        call = {"type": "tool_use", "id": "call_1", "name": "Read", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": '{"file_path": "absent.txt"}'}
        return _message(call, delta, "tool_use")

    def set_up(self, url, key, home):
        """Return its arguments and its environment."""
        quiet = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
        return ["-p"], {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": key, **quiet}


class Codex:
    """How to start Codex, and the scripts by which an engine answers it."""

    program = "codex"

    def says(self, text):
        content = [{"type": "output_text", "text": text}]
        return _response({"type": "message", "role": "assistant", "content": content})

    def calls_a_tool(self):
        call = {"call_id": "call_1", "name": "view_image", "arguments": '{"path": "absent.png"}'}
        return _response({"type": "function_call", **call})

    def set_up(self, url, key, home):
        """Return its arguments and its environment."""
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(CODEX_CONFIG.format(url=url))
        return ["exec", "--skip-git-repo-check"], {"SLUICE_API_KEY": key}


def path_of(agent):
    return shutil.which(agent.program) or pytest.skip(f"`{agent.program}` is not installed")


async def run_turn(agent, url, key, home, timeout=90):
    """Run the real program for one turn, in a new home folder. Return its status and output."""
    arguments, settings = agent.set_up(url, key, home)
    process = await asyncio.create_subprocess_exec(
        *(path_of(agent), *arguments, "Say hello."),
        env={"HOME": str(home), "PATH": os.environ["PATH"], **settings},
        cwd=home,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    try:
        output, _ = await asyncio.wait_for(process.communicate(), timeout)
    finally:
        if process.returncode is None:
            process.terminate()
            await process.wait()
    return process.returncode, output.decode()
