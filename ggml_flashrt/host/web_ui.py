"""llama-server's web UI: upstream's prebuilt one, or else one that npm builds. It is made once, for both builds."""

import hashlib
import io
import os
import shutil
import tarfile
import tempfile
import urllib.request
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path

from ggml_flashrt.cache import cache_dir, digest, locked, staged_folder
from ggml_flashrt.console import notice
from ggml_flashrt.host.cmake_options import is_on
from ggml_flashrt.host.mirror import list_files
from ggml_flashrt.host.tools import cause, cmake_program, run

APP = Path("ui/apps/chat")
DIST = APP / "dist"  # the host embeds what it finds here
# A source distribution has no build number, and upstream then takes the latest too.
ARCHIVE = "buckets/ggml-org/llama-ui/resolve/latest/dist.tar.gz"
SILENCE_SECONDS = 5
NEEDS_NODE = "install Node.js 24 with npm"
NPM_SETTINGS = {"npm_config_fetch_retries": "0", "npm_config_audit": "false", "npm_config_update_notifier": "false"}


class Unavailable(Exception):
    """Why one way to the UI failed."""


class WebUi:
    def __init__(self, host: Path, options: Mapping[str, str]) -> None:
        self._host = host
        ways = {"LLAMA_USE_PREBUILT_UI": _fetch, "LLAMA_BUILD_UI": self._build}
        wanted = (host / APP).is_dir() and not (host / DIST / "index.html").exists()
        self._ways = [way for option, way in ways.items() if wanted and is_on(options.get(option, "ON"))]
        sources = sorted((name, path.stat().st_size) for name, path in list_files(host / APP / "src").items())
        self._folder = cache_dir() / "sources" / f"ui-{digest(sources)[:12]}"

    def files(self) -> dict[Path, Path]:
        """What to add to the host's tree."""
        return {DIST / name: path for name, path in list_files(self._folder).items()} if self._ways else {}

    def state(self) -> list[Path]:
        return sorted(self.files())  # the bundler puts hashes in the names

    def provide(self) -> list[str]:
        """Make the UI unless it is there. Returns a line for the user if it cannot be had."""
        reasons = []
        with locked(self._folder):
            for way in self._ways:
                try:
                    if not self._folder.exists():
                        with staged_folder(self._folder) as staging:
                            way(staging)
                    return []
                except Unavailable as reason:
                    reasons.append(str(reason))
        if not reasons:
            return []
        return [f"The web UI is left out ({'; '.join(reasons)}); {NEEDS_NODE}, then run the build command."]

    def _build(self, folder: Path) -> None:
        if not shutil.which("npm"):
            raise Unavailable("npm is not installed")
        notice("Building the web UI with npm, which takes a few minutes")
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            places = {"UI_SOURCE_DIR": self._host / APP, "UI_BINARY_DIR": scratch, "LLAMA_SOURCE_DIR": self._host}
            definitions = [f"-D{name}={value}" for name, value in places.items()]
            script = self._host / "scripts/ui-assets.cmake"
            done = run([cmake_program(), *definitions, "-DBUILD_UI=ON", "-P", script], NPM_SETTINGS | os.environ)
            if done.returncode != 0 or not Path(scratch, "dist/index.html").exists():
                raise Unavailable(cause(done.stdout).removeprefix("--").strip().removeprefix("stderr: "))
            shutil.copytree(Path(scratch, "dist"), folder, dirs_exist_ok=True)


def _fetch(folder: Path) -> None:
    if is_on(os.environ.get("HF_HUB_OFFLINE", "")):
        raise Unavailable("HF_HUB_OFFLINE is set")
    address = f"{os.environ.get('HF_ENDPOINT') or 'https://huggingface.co'}/{ARCHIVE}"
    try:
        checksum, archive = _read(f"{address}.sha256"), _read(address)
        if not checksum.lower().startswith(hashlib.sha256(archive).hexdigest().encode()):
            raise Unavailable("the prebuilt one has a wrong checksum")
        _unpack(archive, folder)
    except (OSError, HTTPException, ValueError, tarfile.TarError) as error:
        raise Unavailable(f"the prebuilt one cannot be fetched: {getattr(error, 'reason', error)}") from error
    if not (folder / "index.html").exists():
        raise Unavailable("the prebuilt one has no index.html")


def _read(address: str) -> bytes:
    with urllib.request.urlopen(address, timeout=SILENCE_SECONDS) as response:
        return response.read()


def _unpack(archive: bytes, folder: Path) -> None:
    """Only plain files inside `folder`. tarfile has a filter for that only from Python 3.11.4 on."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in tar:
            path = (folder / member.name).resolve()
            if member.isfile() and path.is_relative_to(folder) and (content := tar.extractfile(member)):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content.read())
