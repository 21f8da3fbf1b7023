"""`GET /admin/usage`."""

import asyncio

import msgspec
from fastapi import Request
from fastapi import Response

from router.errors import ApiError
from router.usage.file import LedgerError
from router.usage.ledger import UsageLedger
from router.usage.report import UsageQuery


async def usage_response(ledger: UsageLedger | None, request: Request) -> Response:
    if not ledger:
        raise ApiError.of(404, "no_ledger", "This router keeps no usage ledger.")
    if len(request.query_params.multi_items()) > len(request.query_params):
        raise ApiError.bad_request("Give each parameter only once.")
    try:
        query = UsageQuery.parse(request.query_params)
    except ValueError as error:
        raise ApiError.bad_request(str(error)) from None
    try:
        return Response(
            await asyncio.to_thread(_answer, ledger, query), media_type="application/json"
        )
    except LedgerError as error:
        raise ApiError.of(503, "ledger_unavailable", f"Cannot read the ledger: {error}") from None


def _answer(ledger: UsageLedger, query: UsageQuery) -> bytes:
    report = query.report(ledger.lines(query.selection))
    return msgspec.json.encode(report | {"problem": ledger.problem})
