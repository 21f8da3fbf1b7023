"""The routes that reach an engine, and which fields of a body the router reads on each.

A field that vLLM ignores on a route is not read there, so it cannot make a request look smaller.
"""

import enum


class Route(enum.StrEnum):
    CHAT = "/v1/chat/completions"
    COMPLETIONS = "/v1/completions"
    RESPONSES = "/v1/responses"
    MESSAGES = "/v1/messages"
    EMBEDDINGS = "/v1/embeddings"
    SCORE = "/score"
    SCORE_V1 = "/v1/score"
    RERANK = "/rerank"
    RERANK_V1 = "/v1/rerank"
    RERANK_V2 = "/v2/rerank"
    TOKENIZE = "/tokenize"
    DETOKENIZE = "/detokenize"
    COUNT_TOKENS = "/v1/messages/count_tokens"


CHUNKED = frozenset({Route.CHAT, Route.COMPLETIONS})  # their streams are chunks, then `[DONE]`
GENERATING = CHUNKED | {Route.RESPONSES, Route.MESSAGES}
SCORING = frozenset({Route.SCORE, Route.SCORE_V1, Route.RERANK, Route.RERANK_V1, Route.RERANK_V2})
FREE = frozenset({Route.TOKENIZE, Route.DETOKENIZE, Route.COUNT_TOKENS})  # the model does not run
ANTHROPIC = frozenset({Route.MESSAGES, Route.COUNT_TOKENS})

_SAMPLING = "n max_tokens min_tokens temperature return_token_ids stream stream_options"
_OWN_FIELDS = {
    Route.CHAT: f"messages tools max_completion_tokens {_SAMPLING}",
    Route.COMPLETIONS: f"prompt prompt_embeds {_SAMPLING}",
    Route.RESPONSES: (
        "input previous_input_messages instructions tools max_output_tokens previous_response_id"
        " stream"
    ),
    Route.MESSAGES: "messages system tools max_tokens stream",
    Route.EMBEDDINGS: "input messages",
    **dict.fromkeys(SCORING, "query queries documents items text_1 text_2 data_1 data_2"),
    **dict.fromkeys(FREE, ""),
}
FIELDS_READ = {
    route: frozenset(("model", "cache_salt", *names.split()))
    for route, names in _OWN_FIELDS.items()
}

# What else may be written into each prompt. Only its length is read.
_TEMPLATE = ("chat_template", "chat_template_kwargs")
TEMPLATED: dict[Route, tuple[str, ...]] = {
    Route.CHAT: ("documents", *_TEMPLATE),
    Route.COMPLETIONS: ("suffix",),
    Route.RESPONSES: ("chat_template_kwargs",),
    Route.MESSAGES: ("chat_template_kwargs",),
    Route.EMBEDDINGS: _TEMPLATE,
    **dict.fromkeys(SCORING, ("instruction", "chat_template_kwargs")),
    **dict.fromkeys(FREE, ()),
}
