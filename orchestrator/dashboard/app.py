"""The dashboard's addresses, and who may ask for them."""

import contextlib
import hashlib
import re
import secrets
from collections.abc import Callable
from urllib.parse import parse_qs

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from orchestrator.dashboard import drawing, pages
from orchestrator.dashboard.boundary import require_inside
from orchestrator.dashboard.catalog import Catalog, NotFound
from orchestrator.dashboard.pages import Query, View
from orchestrator.errors import OrchestratorError
from orchestrator.failure import printable
from orchestrator.jobs.stopping import stop_job, stop_trial
from orchestrator.runs import stop_requests
from orchestrator.runs.listing import reading_run

_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
"""The port may be any, since `ssh -L` may forward another."""

PageMaker = Callable[[Catalog, Query, contextlib.ExitStack], View]


def create_app(catalog: Catalog, token: str) -> Starlette:
    async def guard(request: Request, call_next: RequestResponseEndpoint) -> Response:
        reason = _refusal(request, token)
        response = PlainTextResponse(reason, 403) if reason else await call_next(request)
        response.headers["Content-Security-Policy"] = drawing.security_policy()
        response.headers["Referrer-Policy"] = "same-origin"
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers["Cache-Control"] = "no-store"
        return response

    def page(path: str, make: PageMaker) -> Route:
        return Route(path, lambda request: _show(catalog, request, make))

    routes = [
        page("/", pages.overview),
        page("/run", pages.run_page),
        page("/trial", pages.trial_page),
        page("/compare", pages.comparison_page),
        Route("/stop", lambda request: _stop(catalog, request), methods=["POST"]),
    ]
    return Starlette(routes=routes, middleware=[Middleware(BaseHTTPMiddleware, dispatch=guard)])


def _refusal(request: Request, token: str) -> str | None:
    """Say why a request is refused, if it is.

    The token is in every address and in no cookie, which a browser would send to all other ports.
    """
    headers = request.headers
    host = headers.get("host", "")
    if not _LOOPBACK.fullmatch(host):  # A site may make its own name resolve to 127.0.0.1.
        return "The dashboard answers only under the names 127.0.0.1 and localhost."
    is_foreign = headers.get("origin", f"http://{host}") != f"http://{host}"
    if headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        # The printed address may be clicked in another page, such as a notebook.
        opens_a_tab = request.method == "GET" and headers.get("sec-fetch-dest") == "document"
        is_foreign = is_foreign or not opens_a_tab
    if is_foreign:
        return "The dashboard refuses requests from other pages."
    given = _query(request).get("token").encode(errors="replace")
    if not secrets.compare_digest(given, token.encode()):
        return "Open the whole address that `orchestrator dashboard` printed, with its token."
    return None


def _query(request: Request) -> Query:
    """Parse the query so that a folder's name survives even if it is not valid UTF-8."""
    return Query(
        parse_qs(request.scope["query_string"].decode("latin-1"), errors="surrogateescape")
    )


def _show(catalog: Catalog, request: Request, make: PageMaker) -> Response:
    query = _query(request)
    try:
        with reading_run(), contextlib.ExitStack() as locks:
            view = make(catalog, query, locks)
            version = ascii((view.version, query)).encode()
            headers = {"ETag": f'"{hashlib.sha256(version).hexdigest()}"'}
            if request.headers.get("if-none-match") == headers["ETag"]:
                return Response(status_code=304, headers=headers)
            page = drawing.render(view.template, view.contents(), catalog.root, query)
            return HTMLResponse(page, headers=headers)
    except OrchestratorError as error:
        page = drawing.render("problem.html", {"problem": str(error)}, catalog.root, query)
        return HTMLResponse(page, _status_of(error))


def _stop(catalog: Catalog, request: Request) -> Response:
    """Do as `orchestrator stop` does, and answer with what it would print."""
    query = _query(request)
    try:
        with reading_run():
            with catalog.run(query.get("run")).current() as run:
                trial = pages.trial_of(run, query.get("trial")) if "trial" in query.values else None
            require_inside(catalog.root, run.folder / stop_requests.FOLDER)
            message = stop_trial(run.folder, trial.key) if trial else stop_job(run.folder)
        return PlainTextResponse(printable(message))
    except OrchestratorError as error:
        return PlainTextResponse(printable(str(error)), _status_of(error))


def _status_of(error: OrchestratorError) -> int:
    return 404 if isinstance(error, NotFound) else 409
