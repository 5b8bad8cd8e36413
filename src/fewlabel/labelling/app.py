"""The labelling page's routes. Every address starts with the token."""

import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

from flask import Flask, Response, abort, jsonify, request
from pydantic import Field, ValidationError

from fewlabel.data.images.decode import decoded_or_reason
from fewlabel.data.images.preview import as_jpeg
from fewlabel.errors import InputError
from fewlabel.labelling.session import LabellingSession
from fewlabel.runtime.config import Settings

_LONGEST_EDGES = {"small": 256, "large": 1280, "full": 16_384}  # browsers show no more than that
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class _Action(Settings):
    ids: list[int] = Field(min_length=1)
    label: str = ""


def make_app(session: LabellingSession, token: str, finish: Callable[[], None]) -> Flask:
    root = f"/{token}"
    app = Flask(__name__, static_url_path=f"{root}/static")
    # Without the check of the host, another site could reach us by pointing its name here.
    app.config.update(TRUSTED_HOSTS=["127.0.0.1", "localhost"], MAX_CONTENT_LENGTH=1 << 16)

    @app.before_request
    def require_token() -> None:
        given = request.path.split("/")[1]
        if not secrets.compare_digest(given.encode(), token.encode()):
            abort(403, "Open the address that `fewlabel label` printed.")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.errorhandler(InputError)
    @app.errorhandler(ValidationError)
    @app.errorhandler(OSError)
    def explain(error: Exception) -> tuple[dict[str, str], int]:
        return {"error": str(error)}, 500 if isinstance(error, OSError) else 400

    @app.get(f"{root}/")
    def page() -> Response:
        return app.send_static_file("label.html")

    @app.get(f"{root}/state")
    def state() -> dict[str, Any]:
        return session.state() | {"held": session.describe(request.args.getlist("held", type=int))}

    @app.get(f"{root}/similar/<int:number>")
    def similar(number: int) -> list[dict[str, Any]]:
        return session.similar(number)

    @app.get(f"{root}/image/<int:number>/<size>")
    def image(number: int, size: str) -> Response:
        if number >= len(session.origins) or size not in _LONGEST_EDGES:
            abort(404)
        decode = partial(session.viewer.whole, longest=_LONGEST_EDGES[size])
        picture = decoded_or_reason(decode, session.origins[number])
        if isinstance(picture, str):
            abort(422, picture)
        small = max(picture.size) <= _LONGEST_EDGES["small"]  # which the page will magnify
        return Response(
            as_jpeg(picture, quality=100 if small else 92),
            mimetype="image/jpeg",
            headers={"Cache-Control": "private, max-age=3600"},
        )

    @app.post(f"{root}/<any(answer, skip, undo):verb>")
    def act(verb: str) -> dict[str, Any]:
        action = _Action.model_validate(request.get_json())
        if verb == "answer":
            session.answer(action.ids, action.label)
        else:
            (session.skip if verb == "skip" else session.undo)(action.ids)
        return state()

    @app.post(f"{root}/finish")
    def end() -> Response:
        response = jsonify({})
        response.call_on_close(finish)
        return response

    return app
