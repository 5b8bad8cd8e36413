"""The labelling page's routes. Every address starts with the token."""

import mimetypes
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from flask import Flask, Response, abort, jsonify, request
from pydantic import Field, ValidationError

from fewlabel.data.images.decode import decoded_or_reason
from fewlabel.data.images.preview import as_jpeg
from fewlabel.errors import InputError
from fewlabel.labelling.presenter import GridRequest, Json, Presenter
from fewlabel.labelling.session import LabellingSession
from fewlabel.options.learning import FitOptions
from fewlabel.results import FitResult
from fewlabel.runtime.config import Settings

_LONGEST_EDGES = {"small": 256, "large": 1280, "full": 16_384}  # browsers show no more than that
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class _Images(Settings):
    ids: list[int] = Field(min_length=1)
    label: str = ""
    keep: list[str] = Field(default_factory=list)  # classes that a change leaves as they are


class _Grid(Settings):
    ids: list[int]
    label: str
    exceptions: list[int] = Field(default_factory=list)


class _Class(Settings):
    old: str
    label: str = ""


def make_app(
    session: LabellingSession,
    token: str,
    finish: Callable[[], None],
    fit: Callable[[FitOptions], FitResult] | None = None,
) -> Flask:
    root, presenter, lock = f"/{token}", Presenter(session), threading.Lock()
    evidence_lock = threading.Lock()  # one at a time, and no answer waits for it
    mimetypes.add_type("text/javascript", ".js")  # Windows may say otherwise, and modules need it
    app = Flask(__name__, static_url_path=f"{root}/static")
    # Without the check of the host, another site could reach us by pointing its name here.
    app.config.update(TRUSTED_HOSTS=["127.0.0.1", "localhost"], MAX_CONTENT_LENGTH=1 << 20)

    @app.before_request
    def require_token() -> None:
        given = request.path.split("/")[1]
        if not secrets.compare_digest(given.encode(), token.encode()):
            abort(403, "Open the address that `fewlabel label` printed.")

    @app.after_request
    def add_headers(response: Response) -> Response:
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    @app.errorhandler(InputError)
    @app.errorhandler(ValidationError)
    @app.errorhandler(OSError)
    def explain(error: Exception) -> tuple[dict[str, str], int]:
        return {"error": str(error)}, 500 if isinstance(error, OSError) else 400

    @app.get(f"{root}/")
    def page() -> Response:
        return app.send_static_file("label.html")

    @contextmanager
    def turn() -> Iterator[None]:
        with lock:
            session.refresh()
            yield

    def state(returned: Sequence[str] = ()) -> Json:
        return presenter.state(presenter.names(request.args.getlist("held", type=int)), returned)

    @app.get(f"{root}/state")
    def poll() -> Json:
        with turn():
            return state()

    @app.get(f"{root}/gallery")
    def gallery() -> Json:
        with turn():
            return presenter.gallery()

    @app.post(f"{root}/grid")
    def grid() -> Json:
        asked = GridRequest.model_validate(request.get_json())
        with turn():
            return presenter.grid(asked)

    @app.get(f"{root}/image/<int:number>/<size>")
    def image(number: int, size: str) -> Response:
        if number >= len(session.images) or size not in _LONGEST_EDGES:
            abort(404)
        view = session.viewer.in_surroundings if size == "large" else session.viewer.whole
        decode = partial(view, longest=_LONGEST_EDGES[size])
        picture = decoded_or_reason(decode, session.images[presenter.names([number])[0]])
        if isinstance(picture, str):
            abort(422, picture)
        small = max(picture.size) <= _LONGEST_EDGES["small"]  # which the page will magnify
        return Response(
            as_jpeg(picture, quality=100 if small else 92),
            mimetype="image/jpeg",
            headers={"Cache-Control": "private, max-age=3600"},
        )

    @app.get(f"{root}/image/<int:number>/evidence")
    def evidence(number: int) -> Response:
        """Where the model has no guess, or must not sway the answer, this is the plain image."""
        (name,) = presenter.names([number])
        decode = partial(session.viewer.whole, longest=_LONGEST_EDGES["large"])
        if isinstance(picture := decoded_or_reason(decode, session.images[name]), str):
            abort(422, picture)
        with lock:
            is_blind, own = session.is_blind(name), session.guesses_with_own()
        with evidence_lock:
            lit = None if is_blind else session.suggester.evidence(name, picture, own=own)
        return Response(as_jpeg(lit or picture, quality=92), mimetype="image/jpeg")

    @app.post(f"{root}/<any(answer, change, clear, skip):verb>")
    def on_images(verb: str) -> Json:
        asked = _Images.model_validate(request.get_json())
        names = presenter.names(asked.ids)
        with turn():
            if verb == "answer" and names[1:]:
                session.confirm(names, asked.label)
            elif verb == "answer":
                session.answer(names[0], asked.label)
            elif verb == "change":
                session.change(names, asked.label, asked.keep)
            else:
                (session.clear if verb == "clear" else session.skip)(names)
            return state()

    @app.post(f"{root}/confirm")
    def confirm() -> Json:
        asked = _Grid.model_validate(request.get_json())
        names, exceptions = presenter.names(asked.ids), presenter.names(asked.exceptions)
        with turn():
            session.confirm(names, asked.label, exceptions)
            return state()

    @app.post(f"{root}/<any(rename, merge, remove):verb>")
    def on_class(verb: str) -> Json:
        asked = _Class.model_validate(request.get_json())
        with turn():
            if verb == "remove":
                session.remove(asked.old)
            else:
                (session.rename if verb == "rename" else session.merge)(asked.old, asked.label)
            return state()

    @app.post(f"{root}/<any(undo, redo, again, restore, forget):verb>")
    def on_history(verb: str) -> Json:
        actions: dict[str, Callable[[], list[str] | None]] = {
            "undo": session.undo,
            "redo": session.redo,
            "again": session.offer_skipped,
            "restore": session.restore_lost,
            "forget": session.forget_lost,
        }
        with turn():
            return state(actions[verb]() or ())

    @app.post(f"{root}/save")
    def save() -> Json:
        with turn():
            session.save(fit or abort(404))
            return state()

    @app.get(f"{root}/report")
    def report() -> Response:
        """The page's last stop. The report states a policy of its own, which allows no script."""
        if not (session.saved and session.saved.report):
            abort(404)
        policy = {"Content-Security-Policy": "frame-ancestors 'none'"}
        text = Path(session.saved.report).read_bytes()
        response = Response(text, mimetype="text/html", headers=policy)
        response.call_on_close(finish)
        return response

    @app.post(f"{root}/finish")
    def end() -> Response:
        with lock:  # with no refresh: a file that cannot be read must not keep the user here
            response = jsonify(presenter.state([], is_last=True))
        response.call_on_close(finish)
        return response

    return app
