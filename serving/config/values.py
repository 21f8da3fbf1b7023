"""What YAML can say and JSON cannot. The args travel, and are kept, as JSON."""

import math
import re
from collections.abc import Iterator

from policies.settings import KeyPath, Problem

_HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")


def unfit_values(value: object, path: KeyPath = ()) -> Iterator[Problem]:
    match value:
        case str() if _HALF_A_CHARACTER.search(value):
            yield path, "has half of a \\u escape pair; write the character itself"
        case int() if value.bit_length() > 64:
            yield path, "is too large a number"
        case float() if not math.isfinite(value):
            yield path, "should be a finite number; for no limit, write none"
        case bytes() | set():
            yield path, "is !!binary or a !!set, which a config cannot hold"
        case list() | tuple():
            for index, item in enumerate(value):
                yield from unfit_values(item, (*path, index))
        case dict():
            for key, item in value.items():
                unfit_key = [*unfit_values(key, (*path, ascii(key)))]
                yield from unfit_key or unfit_values(item, (*path, str(key)))
