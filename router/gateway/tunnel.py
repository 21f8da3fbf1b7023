"""Carries a request for one of the Router's own routes there, and the answer back."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.types import ASGIApp, Scope, Send
from starlette.types import Message as AsgiMessage

from router.gateway.messages import Answer, Question

logger = logging.getLogger("sluice")

Event = dict[str, Any]
Ask = Callable[[dict[str, Any], bytes], Awaitable[list[Event]]]

_CARRIED = ("type", "method", "path", "root_path", "query_string", "headers")


async def forward(ask: Ask, scope: Scope, body: bytes, send: Send) -> None:
    for event in await ask({key: scope[key] for key in _CARRIED if key in scope}, body):
        await send(event)


async def answer(app: ASGIApp, question: Question) -> Answer:
    unread: list[AsgiMessage] = [{"type": "http.request", "body": question.body}]
    events: list[Event] = []

    async def receive() -> AsgiMessage:
        return unread.pop() if unread else await asyncio.Future()

    async def send(event: AsgiMessage) -> None:
        events.append(dict(event))

    try:
        await app(question.scope, receive, send)
    except Exception:  # it has answered 500 by now
        logger.exception("%s failed", question.scope["path"])
    return Answer(question.id, events)
