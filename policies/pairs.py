"""Which replicas of a split pool can serve a request together."""

from collections.abc import Sequence
from typing import TypeVar

from policies.views import Replica

Each = TypeVar("Each", bound=Replica)

_PARTNER = {"whole": "whole", "prefill": "decode", "decode": "prefill"}


def paired(replicas: Sequence[Each]) -> list[Each]:
    """Leaves out each prefill or decode replica whose group has none of the other kind."""
    present = {(replica.group, replica.stage) for replica in replicas}
    return [r for r in replicas if (r.group, _PARTNER[r.stage]) in present]
