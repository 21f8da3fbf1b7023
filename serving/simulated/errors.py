"""Refusals, in vLLM's form."""

from aiohttp import web


class VllmError(Exception):
    status = 400
    type = "BadRequestError"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param

    def response(self) -> web.Response:
        error = {"message": str(self), "type": self.type, "param": self.param, "code": self.status}
        return web.json_response({"error": error}, status=self.status)


class MalformedBody(VllmError):
    type = "Bad Request"


class InvalidAdapter(VllmError):
    type = "InvalidUserInput"


class NotFound(VllmError):
    status = 404
    type = "NotFoundError"
