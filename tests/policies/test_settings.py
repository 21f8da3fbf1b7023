import pytest
from pydantic import ValidationError

from policies.settings import Count, Limit, Settings, describe, repeats, suggest


class Shelf(Settings):
    name: str
    max_books: Limit = 10


class Room(Settings):
    doors: Count = 1
    shelves: list[Shelf] = []

    @classmethod
    def conflicts(cls, written):
        return repeats(written, "shelves")


def errors(written):
    with pytest.raises(ValidationError) as caught:
        Room.model_validate(written)
    return describe(caught.value)


def test_every_error_comes_at_once_with_its_path():
    shelves = [{"name": "a", "maxBoks": 1}, {"name": "a", "maxBooks": 0}, {}, "shelf"]
    assert errors({"doors": True, "shelves": shelves, "zzz": None}) == [
        "doors: should be a valid integer",
        "shelves[0].maxBoks: unknown key; did you mean 'maxBooks'?",
        "shelves[1].maxBooks: 0 is not allowed here; for no limit, write none",
        "shelves[2].name: is required",
        "shelves[3]: should be a mapping of keys to values",
        "zzz: unknown key; expected one of: doors, shelves",
        "shelves[1].name: 'a' is listed twice",
    ]


def test_keys_are_camel_case_only():
    assert errors({"shelves": [{"name": "a", "max_books": 1}]}) == [
        "shelves[0].max_books: unknown key; did you mean 'maxBooks'?"
    ]


def test_a_root_that_is_not_a_mapping():
    assert errors([1]) == ["should be a mapping of keys to values"]


def test_a_key_left_empty_means_its_default():
    assert Room.model_validate({"doors": None, "shelves": None}) == Room()


def test_suggestions_ignore_case():
    assert suggest("MAXBOOKS", ["name", "maxBooks"]) == "did you mean 'maxBooks'?"
    assert suggest("anything", []) == "none is expected"
