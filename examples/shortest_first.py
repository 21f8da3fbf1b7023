from policies import KeyedOrdering, Request

LONG_PROMPT = 8000  # tokens


class ShortestFirst(KeyedOrdering):
    """Short prompts first, but none is passed by one that came `patience` seconds later."""

    patience: float = 5.0

    def sort_key(self, request: Request) -> float:
        return request.arrival + self.patience * min(request.input_tokens / LONG_PROMPT, 1)
