"""The requests that the page of `teach` makes, as calls of a `Session`.

An image is named by its index in the session's list, so no request holds a path.
"""

import contextlib
import json
import secrets
import shlex
from collections.abc import Callable
from typing import Any

import cv2
import imagecodecs
import numpy as np
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from mmseg_vbll.errors import DataError, VBLLError
from mmseg_vbll.maps import MAPS
from mmseg_vbll.runs.drawing import colour_table
from mmseg_vbll.runs.viewer import pack_plane
from mmseg_vbll.teaching.knowledge import OVERLAYS
from mmseg_vbll.teaching.session import Session

_THUMBNAIL_SIDE = 240
# The JSON types of the fields that the page sends. The session checks their values.
_FIELDS: dict[str, tuple[type, ...]] = dict(
    key=(str,),
    name=(str,),
    image=(int,),
    question=(int,),
    className=(str, type(None)),
    points=(list,),
    radius=(int, float),
)


def _arguments(body: bytes, names: tuple[str, ...]) -> list[Any]:
    """The values of these fields in a JSON object."""
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError, OverflowError):
        fields = json.loads(body)
        if all(type(fields[name]) in _FIELDS[name] for name in names):
            if "points" in names:
                fields["points"] = [(float(x), float(y)) for x, y in fields["points"]]
            return [fields[name] for name in names]
    raise DataError(f"The request must be a JSON object with these fields: {', '.join(names)}.")


def _route(method: str, path: str, call: Callable[..., Any], *fields: str) -> Route:
    """Call a function in a worker thread, with the path's parameters and then these fields of the body."""

    def respond(parameters: list[Any], body: bytes) -> Response:
        try:
            result = call(*parameters, *(_arguments(body, fields) if fields else ()))
        except VBLLError as error:
            return PlainTextResponse(str(error).encode(errors="replace"), 400)
        except OSError as error:
            # The page keeps what it sent, and tries again.
            return PlainTextResponse(error.strerror or str(error), 507)
        if isinstance(result, Response):
            return result
        # Escaped to ASCII, since a file's name need not be valid Unicode.
        return Response(json.dumps(result, default=vars), media_type="application/json")

    async def endpoint(request: Request) -> Response:
        try:
            body = await request.body()
        except ClientDisconnect:
            return Response(status_code=400)
        return await run_in_threadpool(respond, list(request.path_params.values()), body)

    return Route(path, endpoint, methods=[method])


def _jpeg(picture: np.ndarray) -> Response:
    content = imagecodecs.jpeg8_encode(picture, level=95, subsampling="444")
    return Response(bytes(content), media_type="image/jpeg")


def _thumbnail(picture: np.ndarray) -> np.ndarray:
    scale = min(_THUMBNAIL_SIDE / max(picture.shape[:2]), 1)
    height, width = (max(round(side * scale), 1) for side in picture.shape[:2])
    return cv2.resize(picture, (width, height), interpolation=cv2.INTER_AREA)


def api_routes(session: Session, stop: Callable[[], None]) -> list[Route]:
    """The routes below /api. A reply to a POST means that its change is on disk."""
    config, checkpoint = (str(session.folder / name) for name in ("config.py", "model.pth"))
    setup = dict(
        folder=str(session.folder),
        # A question's id holds only within one start of the command.
        start=secrets.token_hex(8),
        command=shlex.join(["mmseg-vbll", "predict", config, checkpoint, "IMAGES", "--out", "review"]),
        colours={name: colour_table(MAPS[name].colours).tolist() for name in OVERLAYS},
    )

    def layers(image: int, overlay: str = "") -> dict[str, Any] | None:
        found = session.layers(image, [overlay] if overlay else [])
        if found is None:
            return None
        height, width = found.labels.shape
        planes = {name: pack_plane(name, values) for name, values in dict(found.maps, labels=found.labels).items()}
        return dict(revision=found.revision, width=width, height=height, planes=planes)

    def label_of(name: str | None) -> int | None:
        """The page gives a class by name, since another tab may have changed the numbers."""
        names = [state.name for state in session.state().classes]
        if name is not None and name not in names:
            raise DataError(f"There is no class {name!r}. It may have been renamed or removed.")
        return None if name is None else names.index(name)

    def paint(key: str, image: int, name: str | None, points: list[tuple[float, float]], radius: float) -> None:
        session.paint(key, image, label_of(name), points, radius)

    def answer(key: str, question: int, name: str | None) -> None:
        session.answer(key, question, label_of(name))

    return [
        _route("GET", "/setup", lambda: setup),
        _route("GET", "/state", session.state),
        _route("GET", "/question", session.next_question),
        _route("GET", "/images", session.images),
        _route("GET", "/images/{image:int}/picture", lambda image: _jpeg(session.picture(image))),
        _route("GET", "/images/{image:int}/thumbnail", lambda image: _jpeg(_thumbnail(session.picture(image)))),
        _route("GET", "/images/{image:int}/marks", session.marks),
        _route("GET", "/images/{image:int}/layers", layers),
        _route("GET", "/images/{image:int}/layers/{overlay}", layers),
        _route("POST", "/classes", session.add_class, "name"),
        _route("POST", "/classes/{label:int}/rename", session.rename_class, "name"),
        _route("POST", "/classes/{label:int}/remove", session.remove_class),
        _route("POST", "/paint", paint, "key", "image", "className", "points", "radius"),
        _route("POST", "/answer", answer, "key", "question", "className"),
        _route("POST", "/undo", session.undo, "key"),
        _route("POST", "/save", session.save),
        _route("POST", "/stop", stop),
    ]
