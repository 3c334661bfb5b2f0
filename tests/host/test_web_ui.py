"""Getting the web UI, from a mock hub on loopback and from a mock of the host's npm script."""

import hashlib
import io
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from ggml_flashrt.host.web_ui import APP, ARCHIVE, DIST, WebUi

pytest.importorskip("cmake", reason="a bundle does not build")

NPM_WORKS = 'file(WRITE "${UI_BINARY_DIR}/dist/index.html" "from npm")'
NPM_FAILS = 'message(STATUS "  stderr: npm error code EBADENGINE")'


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """A function that puts a UI on the hub."""
    path = tmp_path / "hub" / ARCHIVE
    path.parent.mkdir(parents=True)

    def write(names=("./index.html",), checksum=None):
        with tarfile.open(path, "w:gz") as tar:
            for name in names:
                member = tarfile.TarInfo(name)
                member.size = len(b"prebuilt")
                tar.addfile(member, io.BytesIO(b"prebuilt"))
        path.with_name(f"{path.name}.sha256").write_text(checksum or hashlib.sha256(path.read_bytes()).hexdigest())

    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "hub")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield write
        server.shutdown()


@pytest.fixture
def web_ui(tmp_path, empty_cache, publish, monkeypatch):
    """A function that gives the UI of a host whose npm script is `npm`; None for a machine with no npm."""
    for folder in (tmp_path / "host" / APP, tmp_path / "host/scripts", tmp_path / "bin"):
        folder.mkdir(parents=True)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))

    def make(npm=None, **options):
        if npm:
            (tmp_path / "bin/npm").touch(mode=0o755)
            (tmp_path / "host/scripts/ui-assets.cmake").write_text(npm)
        return WebUi(tmp_path / "host", options)

    return make


def index(ui):
    assert ui.provide() == []
    return ui.files()[DIST / "index.html"].read_text()


def test_the_prebuilt_ui_comes_first_and_is_fetched_once(web_ui, publish, empty_cache):
    publish(["./index.html", "../outside"])
    assert index(web_ui(NPM_WORKS)) == "prebuilt"
    assert not list(empty_cache.rglob("outside"))
    publish(checksum="wrong")
    assert index(web_ui(NPM_WORKS)) == "prebuilt"


def test_npm_builds_what_cannot_be_fetched(web_ui):
    assert index(web_ui(NPM_WORKS)) == "from npm"


@pytest.mark.parametrize(
    ("published", "npm", "reasons"),
    [
        (None, None, "cannot be fetched: File not found; npm is not installed"),
        ({"checksum": "0" * 64}, NPM_FAILS, "has a wrong checksum; npm error code EBADENGINE"),
        ({"names": ["other.html"]}, None, "has no index.html; npm is not installed"),
    ],
)
def test_a_ui_that_cannot_be_had_is_one_line(web_ui, publish, published, npm, reasons):
    if published:
        publish(**published)
    ui = web_ui(npm)
    (line,) = ui.provide()
    assert f"(the prebuilt one {reasons}); install Node.js" in line
    assert ui.files() == {}


def test_each_way_can_be_turned_off(web_ui, publish, monkeypatch):
    publish()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "(HF_HUB_OFFLINE is set)" in web_ui(NPM_WORKS, LLAMA_BUILD_UI="OFF").provide()[0]
    monkeypatch.delenv("HF_HUB_OFFLINE")
    assert index(web_ui(NPM_WORKS, LLAMA_USE_PREBUILT_UI="OFF")) == "from npm"
    neither = web_ui(LLAMA_BUILD_UI="OFF", LLAMA_USE_PREBUILT_UI="OFF")
    assert (neither.provide(), neither.files()) == ([], {})
