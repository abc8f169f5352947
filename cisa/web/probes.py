"""The metrics and health check endpoints, which every process of a cluster can serve."""

from collections.abc import Callable

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from cisa.monitoring.metrics import build_registry
from cisa.monitoring.status import Status


def build_probe_routes(
    get_status: Callable[[], Status], is_healthy: Callable[[], bool], is_ready: Callable[[], bool]
) -> list[Route]:
    registry = build_registry(get_status)

    async def get_metrics(_request: Request) -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return [
        Route("/metrics", get_metrics),
        _build_check_route("/healthz", is_healthy),
        _build_check_route("/readyz", is_ready),
    ]


def _build_check_route(path: str, predicate: Callable[[], bool]) -> Route:
    async def run_check(_request: Request) -> Response:
        return PlainTextResponse("ok\n") if predicate() else PlainTextResponse("unavailable\n", 503)

    return Route(path, run_check)
