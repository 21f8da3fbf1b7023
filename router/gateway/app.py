"""A gateway's HTTP application. It serves `/v1` itself, and passes the rest to the Router."""

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from router.api.app import FrontApp, route_path
from router.api.token import is_admin
from router.api.upload import read_admin_body
from router.errors import ApiError
from router.gateway import tunnel
from router.gateway.gateway import Gateway


class GatewayApp(FrontApp):
    def __init__(self, gateway: Gateway, behind_serve: bool = True) -> None:
        super().__init__(gateway.front, self._pass_on, behind_serve)
        self._gateway = gateway

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.own_routes(scope, receive, send)
        gateway, bounds = self._gateway, self._gateway.front.config.bounds
        # Only an admin's body is of any use to the Router, so nobody else can load it with one.
        admin = is_admin(Headers(scope=scope).get("authorization", ""), gateway.admin_token)
        try:
            body = await read_admin_body(scope, receive, bounds) if admin else b""
            return await tunnel.forward(gateway.ask, scope, body, send)
        except ApiError as error:
            response = Response(error.body, error.status, error.headers)
        # A balancer must not take out a gateway that is keeping requests for the next Router.
        if route_path(scope) == "/health" and not gateway.given_up:
            response = JSONResponse({"status": "waiting-for-router"})
        return await response(scope, receive, send)
