"""The server's guards, limits and signals. Every request goes to the test's own server."""

import http.client
import json
import os
import signal
import socket

import pytest
from teaching_helpers import tiny_session

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.teaching import server

STROKE = dict(key="k", image=0, className="a", points=[[3, 4]], radius=1)


def call(served, path, body=None, **headers):
    """The status, text and headers of the reply. A header of None is left out."""
    headers = dict(Authorization=f"token {served.url.split('token=')[1]}") | headers
    connection = http.client.HTTPConnection("127.0.0.1", served.port, timeout=60)
    body = json.dumps(body) if isinstance(body, dict) else body
    given = {name.replace("_", "-"): value for name, value in headers.items() if value is not None}
    connection.request("GET" if body is None else "POST", path, body, given)
    with connection.getresponse() as reply:
        return reply.status, reply.read().decode(errors="replace"), reply.headers


def test_only_its_own_page_with_the_token_is_served(served):
    refused = [
        dict(Authorization=None),
        dict(Authorization="token wrong"),
        dict(Authorization="token é"),
        dict(Host="example.invalid"),
        dict(Host=f"localhost.example.invalid:{served.port}"),
        dict(Origin="http://example.invalid"),
        dict(Origin=f"http://127.0.0.1:{served.port + 1}"),
        dict(Origin="null"),
    ]
    for headers in refused:
        for path, body in (("/", None), ("/api/images/0/picture", None), ("/api/classes", dict(name="a"))):
            assert call(served, path, body, **headers)[0] == 403, (path, headers)
    assert served.session.state().classes == []

    status, text, headers = call(
        served, served.url.removeprefix(f"http://127.0.0.1:{served.port}"), Authorization=None
    )
    assert status == 200 and "<canvas" in text
    assert (
        "default-src 'none'" in headers["Content-Security-Policy"] and headers["Referrer-Policy"] == "no-referrer"
    )
    # As through a tunnel from another port.
    assert call(served, "/api/classes", dict(name="a"), Host="localhost:9", Origin="http://localhost:9")[0] == 200


def test_bad_requests_are_refused_and_change_nothing(served):
    served.session.add_class("a")
    for path in (
        "/api/images/n0.png/picture",
        "/api/images/../answers.jsonl",
        "/api/images/-1/picture",
        "/index.html",
    ):
        assert call(served, path)[0] == 404
    for path in ("/api/images/4/picture", f"/api/images/{10**30}/marks", "/api/images/0/layers/other"):
        assert call(served, path)[0] == 400
    changes = [
        dict(image="0"),
        dict(image=True),
        dict(image=-1),
        dict(className="b"),
        dict(key=""),
        dict(radius=1e9),
    ]
    points = [
        [],
        [1],
        [[1, 2, 3]],
        [["a", 1]],
        [[float("nan"), 1]],
        [[1e300, 1]],
        [[10**400, 1]],
        [[1, 1]] * 10_001,
    ]
    bodies = ["", "[]", "{}", "[" * 100_000, *(STROKE | change for change in changes)]
    for body in bodies + [STROKE | dict(points=path) for path in points]:
        assert call(served, "/api/paint", body)[0] == 400, str(body)[:100]
    assert call(served, "/api/paint", "", Content_Length=str(server.MAX_REQUEST_BYTES + 1))[0] == 413
    assert call(served, "/api/paint", "0\r\n\r\n", Transfer_Encoding="chunked")[0] == 413
    assert call(served, "/api/stop")[0] == 405
    assert served.session.state().strokes == 0
    # A reply may be lost, so the page repeats itself.
    assert [call(served, "/api/paint", STROKE)[0] for _ in range(2)] == [200, 200]
    assert served.session.state().strokes == 1


def test_a_busy_port_is_named_and_a_busy_default_is_passed_over(monkeypatch):
    with server.listen(0) as taken:
        address, port = taken.getsockname()
        assert address == "127.0.0.1"
        with pytest.raises(ConfigError, match=f"Port {port} cannot be opened: another program uses it"):
            server.listen(port)
        monkeypatch.setattr(server, "DEFAULT_PORT", port)
        with server.listen(None) as other:
            assert other.getsockname()[1] != port
    with pytest.raises(ConfigError, match="up to 65535"):
        server.listen(70_000)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_serve_return(tmp_path, tiny_dinov2, number):
    handler, addresses = signal.getsignal(number), []

    def interrupt(url):
        addresses.append(url)
        socket.create_connection(sock.getsockname()).close()
        os.kill(os.getpid(), number)

    with tiny_session(tmp_path, tiny_dinov2.folder) as session, server.listen(0) as sock:
        server.serve(session, sock, interrupt)
    assert len(addresses) == 1 and "/?token=" in addresses[0]
    assert signal.getsignal(number) == handler
