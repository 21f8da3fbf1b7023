"""A form for a transcription, as Starlette reads it in the engine."""

import aiohttp
import pytest
from starlette.requests import Request

from router.config.bounds import DEFAULT_BOUNDS
from router.errors import ApiError
from router.request.body import Route
from router.request.form import AUDIO_BYTES_PER_TOKEN, Form

SOUND = bytes(range(256)) * 4000 + b"\r\n--"


async def written(*fields, files=("file",)):
    form = aiohttp.FormData(fields, default_to_multipart=True)
    for name in files:
        form.add_field(name, SOUND, filename="a.wav")
    payload = form()
    return await payload.as_bytes(), payload.content_type


def parse(data, content_type):
    return Form(Route.TRANSCRIPTIONS, data, content_type, DEFAULT_BOUNDS)


async def as_the_engine_reads(form, **extra):
    async def receive():
        return {"type": "http.request", "body": form.for_engine("served", **extra)}

    scope = {"type": "http", "headers": [(b"content-type", form.content_type.encode())]}
    async with Request(scope, receive).form() as read:
        assert (read["file"].filename, await read["file"].read()) == ("a.wav", SOUND)
        return [(name, value) for name, value in read.multi_items() if name != "file"]


async def test_a_form_reaches_the_engine_with_its_file_and_fields():
    kept = [("prompt", 'Zoë\r\n"said"'), ("kinds[]", "word"), ("kinds[]", "segment")]
    form = parse(*await written(("model", "whisper"), *kept))
    assert (form.model, form.streamed, form.splittable) == ("whisper", False, False)
    assert form.prompt.tokens == pytest.approx(len(SOUND) / AUDIO_BYTES_PER_TOKEN, rel=0.02)
    assert await as_the_engine_reads(form) == [("model", "served"), *kept]


async def test_a_form_cannot_steer_the_engine_or_hide_its_usage():
    xargs = '{"kv_transfer_params": 1, "mine": 2}'
    fields = {"Priority": "-9", "MODEL": "other", "vllm_xargs": xargs, "stream": "True"}
    form = parse(*await written(*fields.items(), ("stream_include_usage", "false")))
    assert form.streamed and not form.has_stream_option("include_usage")
    added = {"max_tokens": 5, "stream_options": {"include_usage": True}}
    assert dict(await as_the_engine_reads(form, **added)) == {
        "model": "served",
        "vllm_xargs": '{"mine":2}',
        "stream": "True",
        "stream_include_usage": "true",
        "max_completion_tokens": "5",
    }


async def test_a_broken_form_gets_a_400():
    data, content_type = await written(("model", "a"))
    broken = [
        (data[:-1000], content_type),
        (data, "multipart/form-data"),
        (data, "multipart/form-data; boundary=other"),
        (b"{}", "application/json"),
        await written(("model", "a"), files=()),
        await written(files=("file", "model")),
        await written(("model", "a"), ("model", "b")),
        await written(("vllm_xargs", "{")),
        await written(*[("a", "b")] * 2000),
    ]
    for each in broken:
        with pytest.raises(ApiError) as raised:
            parse(*each)
        assert raised.value.status == 400
