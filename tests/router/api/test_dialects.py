"""What the router writes itself, read by the official clients' types with no leniency."""

import json

import anthropic.types
import openai.types
import pytest
from openai.types.responses import ResponseErrorEvent

from router.api.inference import error_reply
from router.errors import ApiError
from router.relay.stream import payload_of
from router.request.body import Route
from tests.router.api.test_clients import named
from tests.router.scripted import drop, stream


@pytest.mark.parametrize("status", [400, 401, 403, 404, 405, 408, 429, 500, 502, 503, 504])
def test_an_error_has_each_apis_type(status):
    error = ApiError.of(status, "a_code", "Words.")
    _, body = error_reply(Route.CHAT, error)
    assert openai.types.ErrorObject.model_validate(json.loads(body)["error"]).code == "a_code"
    _, body = error_reply(Route.MESSAGES, error)
    assert anthropic.types.ErrorResponse.model_validate_json(body).error.message == "Words."


async def test_an_error_in_a_responses_stream_takes_the_next_number(rig):
    delta = 'it says "sequence_number": 99'
    words = [named("response.output_text.delta", sequence_number=n, delta=delta) for n in (0, 1)]
    await rig.start(await rig.scripted(stream(*words, drop)))
    body = {"model": "chat", "input": "Hello", "stream": True}
    *_, last, _ = (await rig.request("POST", Route.RESPONSES, json=body)).data.split(b"\n\n")
    assert ResponseErrorEvent.model_validate_json(payload_of(last)).sequence_number == 2


async def test_a_model_card_has_openais_type(rig):
    await rig.start()
    [card] = (await rig.request("GET", "/v1/models")).json["data"]
    assert openai.types.Model.model_validate(card).id == "chat"
