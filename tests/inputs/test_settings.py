"""pip's and conda's configuration, and standard input."""

import os
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from torchfix.backends.conda.channels import permitted
from torchfix.inputs.conda import read_conda_settings
from torchfix.inputs.pip_config import read_pip_settings
from torchfix.inputs.values import read_input
from torchfix.model.errors import BadInputError, UnreachableError


@pytest.fixture(autouse=True)
def no_configuration(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("PIP_", "UV_", "CONDA", "MAMBA")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def server(tmp_path):
    """Serves tmp_path, and lists the paths that were asked for."""

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            httpd.asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as httpd:
        httpd.asked, httpd.url = [], f"http://127.0.0.1:{httpd.server_port}"
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield httpd
        httpd.shutdown()


def test_remote_constraints_and_their_includes(server, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("six<2 \\\n  --hash=sha256:ab\n-c b.txt\n")
    (tmp_path / "b.txt").write_bytes("idna<3\n-c a.txt\n".encode("utf-16"))
    monkeypatch.setenv("PIP_CONSTRAINT", f"{server.url}/a.txt")
    assert read_pip_settings().constraints == ("six<2", "idna<3")


def test_the_address_of_constraints_may_have_a_variable(server, tmp_path, monkeypatch):
    (tmp_path / "madeup0a1b2c.txt").write_text("six<2\n")
    monkeypatch.setenv("TOKEN", "madeup0a1b2c")
    monkeypatch.setenv("PIP_CONSTRAINT", f"{server.url}/${{TOKEN}}.txt")
    assert read_pip_settings().constraints == ("six<2",)
    (tmp_path / "madeup0a1b2c.txt").unlink()
    with pytest.raises(BadInputError, match=r"\{TOKEN\}.txt: the server answered 404"):
        read_pip_settings()


@pytest.mark.parametrize("included", [False, True])
def test_remote_constraints_are_not_fetched_offline(server, tmp_path, monkeypatch, included):
    (tmp_path / "local.txt").write_text(f"-c {server.url}/a.txt\n")
    monkeypatch.setenv("PIP_CONSTRAINT", str(tmp_path / "local.txt") if included else f"{server.url}/a.txt")
    with pytest.raises(BadInputError, match="--offline"):
        read_pip_settings(offline=True)
    assert server.asked == []


def test_constraints_that_cannot_be_fetched_are_an_error(server, monkeypatch):
    monkeypatch.setenv("PIP_CONSTRAINT", f"{server.url}/missing.txt")
    with pytest.raises(BadInputError, match="404"):
        read_pip_settings()
    monkeypatch.setenv("PIP_CONSTRAINT", "http://127.0.0.1:1/a.txt")
    monkeypatch.setenv("PIP_RETRIES", "0")
    with pytest.raises(UnreachableError):
        read_pip_settings()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PIP_INDEX_URL", "http://[127.0.0.1/simple"),
        ("PIP_INDEX_URL", "https://me:se/cret@127.0.0.1/simple"),
        ("PIP_EXTRA_INDEX_URL", "http://127.0.0.1:99999/"),
        ("PIP_FIND_LINKS", "http:///wheels"),
        ("UV_INDEX_URL", "http://a..b/"),
        ("PIP_PROXY", "127.0.0.1:port"),
        ("PIP_TIMEOUT", "nan"),
        ("PIP_TIMEOUT", "0"),
        ("PIP_RETRIES", "many"),
        ("PIP_CERT", "~nouser/ca.pem"),
    ],
)
def test_a_malformed_pip_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(BadInputError, match=name) as caught:
        read_pip_settings()
    assert "cret" not in caught.value.message


@pytest.mark.parametrize("value", ["~nouser/c.txt", "http://[x/c.txt"])
def test_malformed_constraints_are_an_error(monkeypatch, value):
    monkeypatch.setenv("PIP_CONSTRAINT", value)
    with pytest.raises(BadInputError):
        read_pip_settings()


@pytest.mark.parametrize(
    "text",
    [
        "channel_alias: 'http://[x'",
        "default_channels: ['http://127.0.0.1:port/main']",
        "proxy_servers: {https: 'http://[x'}",
        "proxy_servers: {https: [a]}",
        "remote_max_retries: -1",
        "envs_dirs: here",
    ],
)
def test_a_malformed_conda_setting_is_an_error(tmp_path, text):
    (tmp_path / ".condarc").write_text(text)
    with pytest.raises(BadInputError):
        read_conda_settings()


def test_odd_conda_settings_that_conda_accepts(tmp_path, monkeypatch):
    (tmp_path / ".condarc").write_text("envs_dirs: [~nouser/envs]\nremote_read_timeout_secs: 90.5\n")
    monkeypatch.setenv("CONDARC", "~nouser/.condarc")
    settings = read_conda_settings()
    assert (settings.envs_dirs[0].parts[-2:], settings.timeout) == (("~nouser", "envs"), 90.5)


def test_closed_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    with pytest.raises(BadInputError, match="closed"):
        read_input(None, 100)


def test_the_active_environments_condarc_d_can_forbid_a_channel(tmp_path, monkeypatch):
    (tmp_path / "condarc.d").mkdir()
    (tmp_path / "condarc.d/policy.yaml").write_text("denylist_channels: [defaults, nvidia]")
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path))
    places = (read_conda_settings(), "http://alias.test", ("http://vendor.test/pkgs/main",))
    assert [channel.name for channel in permitted(["nvidia", "lab"], *places, are_named=False)] == ["lab"]
    with pytest.raises(BadInputError, match="`denylist_channels` forbids the channel"):
        permitted(["http://vendor.test/pkgs/main"], *places, are_named=True)
