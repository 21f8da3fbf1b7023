"""The fields of a body that the router reads. The engine checks the rest."""

from typing import Annotated, Any, cast

import msgspec
from msgspec import Meta, Raw, Struct

from router.errors import ApiError
from router.relay.prompt import (
    CHARACTERS_PER_TOKEN,
    TOKENS_PER_MEDIA_PART,
    Content,
    Part,
    Prompt,
    Prompts,
    is_given,
)
from router.relay.route import FIELDS_READ, FREE, SCORING, TEMPLATED, Route

Fields = dict[str, Raw]
Size = Annotated[int, Meta(ge=0, lt=2**31)]

LONGEST_MODEL = 1024  # a header can name the model, and then every event repeats whatever this was

_NEEDED = {
    Route.CHAT: "messages",
    Route.MESSAGES: "messages",
    Route.COMPLETIONS: "prompt",
    Route.RESPONSES: "input",
    Route.EMBEDDINGS: "input",
    **dict.fromkeys(SCORING, "documents"),
}


class BodyFields(Struct):
    model: Annotated[str, Meta(max_length=LONGEST_MODEL)]
    cache_salt: str | None = None
    messages: Annotated[list[Part], Meta(min_length=1)] | None = None
    system: Content = None
    instructions: str | None = None
    tools: Raw = Raw()
    prompt: Prompts | None = None
    prompt_embeds: Raw = Raw()
    input: str | list[str | int | list[int] | Part] | None = None
    previous_input_messages: list[Part] | None = None
    previous_response_id: str | None = None
    # The two sides of a score go by several names.
    query: Content = None
    queries: Content = None
    text_1: Content = None
    data_1: Content = None
    documents: Content = None
    items: Content = None
    text_2: Content = None
    data_2: Content = None
    n: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    max_tokens: Size | None = None
    max_completion_tokens: Size | None = None
    max_output_tokens: Size | None = None
    min_tokens: Size | None = None
    temperature: Any = None
    return_token_ids: Any = None
    stream: bool | None = None
    stream_options: Fields | None = None


_read = msgspec.json.Decoder(BodyFields).decode


def read_known(route: Route, fields: Fields) -> BodyFields:
    return _read(
        msgspec.json.encode({name: fields[name] for name in FIELDS_READ[route] & {*fields}})
    )


def prompt_of(route: Route, known: BodyFields, fields: Fields) -> Prompt:
    prompt = _main_prompt(route, known)
    if characters := sum([len(fields[name]) for name in TEMPLATED[route] if name in fields]):
        prompt = prompt.longer_by(characters // CHARACTERS_PER_TOKEN * prompt.count)
    return prompt


def _main_prompt(route: Route, known: BodyFields) -> Prompt:
    if messages := known.messages or (_turns(known) if route is Route.RESPONSES else None):
        system = known.system or known.instructions
        opening = [Part(Raw(b'"system"'), content=system)] if system else []
        return Prompt.of_chat(opening + messages, known.tools)
    if is_given(known.prompt_embeds):
        return Prompt.of_texts(known.prompt or "").longer_by(TOKENS_PER_MEDIA_PART, has_media=True)
    if known.prompt is not None:
        return Prompt.of_texts(known.prompt)
    if known.input is not None:
        return _of_input(known.input)
    if documents := known.data_2 or known.documents or known.items or known.text_2:
        queries = known.data_1 or known.query or known.queries or known.text_1
        return Prompt.of_pairs(queries, documents)
    if route in FREE:
        return Prompt(0)
    raise ApiError.bad_request(f"The body needs `{_NEEDED[route]}`.", param=_NEEDED[route])


def _turns(known: BodyFields) -> list[Part]:
    earlier = known.previous_input_messages or []
    if isinstance(known.input, str):
        return [*earlier, Part(Raw(b'"user"'), content=known.input)]
    return [*earlier, *(item for item in known.input or () if isinstance(item, Part))]


def _of_input(given: str | list[str | int | list[int] | Part]) -> Prompt:
    """vLLM also embeds a conversation that is given as `input`."""
    if isinstance(given, list) and Part in map(type, given):
        return Prompt.of_chat([item for item in given if isinstance(item, Part)], Raw())
    return Prompt.of_texts(cast(Prompts, given))
