import socketserver
import threading

import pytest

from torchfix.model.errors import BadInputError, UnreachableError
from torchfix.model.settings import Connection
from torchfix.system.http import Http


@pytest.mark.parametrize(
    "url", ["http://[127.0.0.1/a", "http://127.0.0.1:99999/a", "http://bob:SECRET/x@127.0.0.1:1/a"]
)
def test_a_malformed_url_is_bad_input(url):
    with pytest.raises(BadInputError, match="not a valid URL") as caught:
        Http(Connection()).request(url)
    assert "SECRET" not in caught.value.message


@pytest.mark.parametrize(
    ("url", "proxy"),
    [
        ("http:///a", None),
        ("no-scheme/a", None),
        ("http://bob:密码@127.0.0.1:1/a", None),
        ("http://127.0.0.1:1/a", "http://[127.0.0.1"),
        ("http://127.0.0.1:1/a", "http://bob:SECRET/x@127.0.0.1:1"),
    ],
)
def test_a_request_that_cannot_be_sent_is_a_clear_error(url, proxy):
    with pytest.raises(UnreachableError) as caught:
        Http(Connection(proxy=proxy)).request(url, quick=True)
    assert "SECRET" not in caught.value.message


@pytest.mark.parametrize(
    ("start", "cause"), [(b"HTTP/1.0 500 cannot serve", "500 Internal Server Error"), (b"What is", "not HTTP")]
)
def test_a_servers_own_words_are_not_repeated(start, cause):
    class Echo(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(start + b" " + self.rfile.readline() + b"\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(UnreachableError, match=cause) as caught:
            Http(Connection()).request(f"http://127.0.0.1:{server.server_address[1]}/SECRET", quick=True)
    assert "SECRET" not in caught.value.cause
