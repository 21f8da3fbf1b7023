"""Calls the handle from a driver and from a task, with none of Sluice importable."""

import json
import sys

import ray
from ray import serve

import router

sys.modules.update(serving=None, policies=None)

CHAT = {"model": "chat", "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 3}


def rejection(call):
    try:
        call()
    except Exception as error:
        return [error.status, error.reason, error.retry_after]
    return None


@ray.remote(num_cpus=0)
def from_a_task():
    return serve.get_app_handle("sluice").chat.remote(CHAT).result()


ray.init(address=sys.argv[1], log_to_driver=False)
sluice = serve.get_app_handle("sluice")
streaming = sluice.options(stream=True)
text = {"model": "chat", "prompt": "Hello", "max_tokens": 3}
no_replica = CHAT | {"model": "off"}
seen = {
    "router": router.OWNER,
    "chat": sluice.chat.remote(CHAT, tenant="a", objective="interactive", ttft_ms=500).result(),
    "completions": sluice.completions.remote(text).result(),
    "embeddings": sluice.embeddings.remote({"model": "chat", "input": ["a", "b"]}).result(),
    "stream_chat": list(streaming.stream_chat.remote(CHAT)),
    "stream_completions": list(streaming.stream_completions.remote(text)),
    "task": ray.get(from_a_task.remote()),
    "large": sluice.chat.remote(CHAT | {"padding": "x" * 10_000_000}).result(),
    "unknown": rejection(sluice.chat.remote(CHAT | {"model": "nope"}).result),
    "expired": rejection(sluice.chat.remote(no_replica, objective="hasty").result),
    "expired_stream": rejection(
        lambda: list(streaming.stream_chat.remote(no_replica, objective="hasty"))
    ),
}

# The model has one place, so each call below is answered only if the stream before gave it up.
narrow = CHAT | {"model": "narrow"}
abandoned = streaming.stream_chat.remote(narrow | {"max_tokens": 100})
next(abandoned)
seen["after_abandoned"] = sluice.chat.remote(narrow).result(timeout_s=60)
cancelled = streaming.stream_chat.remote(narrow | {"max_tokens": 100_000})
next(cancelled)
cancelled.cancel()
seen["after_cancelled"] = sluice.chat.remote(narrow).result(timeout_s=60)
print(json.dumps(seen))
