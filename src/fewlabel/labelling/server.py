"""Serving the labelling page on this machine alone, until it is finished or interrupted."""

import secrets
import socket
import threading
import webbrowser
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from werkzeug.serving import WSGIRequestHandler, make_server

from fewlabel.errors import InputError
from fewlabel.labelling.app import make_app
from fewlabel.labelling.session import LabellingSession
from fewlabel.options.learning import FitOptions
from fewlabel.results import FitResult
from fewlabel.runtime.progress import say

_LOOPBACK = "127.0.0.1"


class _Quiet(WSGIRequestHandler):
    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """A line for each request would bury the address."""


def listen(port: int) -> socket.socket:
    try:
        return socket.create_server((_LOOPBACK, port))
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Cannot listen on --port {port}: it is taken or not allowed. Give another, or "
            "leave it out to take any free one."
        ) from error


def serve(
    session: LabellingSession,
    listener: socket.socket,
    fit: Callable[[FitOptions], FitResult],
    *,
    browser: bool,
) -> None:
    token, port = secrets.token_urlsafe(24), listener.getsockname()[1]
    app = make_app(session, token, finish=lambda: server.shutdown(), fit=fit)
    server = make_server(
        _LOOPBACK, port, app, threaded=True, request_handler=_Quiet, fd=listener.fileno()
    )
    address = f"http://{_LOOPBACK}:{port}/{token}/"
    with suppress(KeyboardInterrupt), _opened_in_browser(address) if browser else nullcontext():
        say(f"Label at {address}")
        say(f"Each answer is saved to {session.file.path} at once. Press Ctrl-C to finish.")
        server.serve_forever()


@contextmanager
def _opened_in_browser(address: str) -> Iterator[None]:
    """Other users can read a browser's command line, so it gets a private file that leads on."""
    parent = Path.home() if Path("/snap/bin").is_dir() else None  # a snap has a /tmp of its own
    with TemporaryDirectory(prefix="fewlabel-page-", dir=parent) as folder:
        page = Path(folder, "open.html").resolve()
        page.write_text(
            f'<!doctype html><meta http-equiv="refresh" content="0; url={address}">'
            f'<a href="{address}">Open the labelling page</a>'
        )
        # A browser in a terminal may not return until it is closed.
        threading.Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()
        yield
