import hashlib
import shutil

import pytest

from ggml_flashrt import layout
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.source import sdist_dir


@pytest.fixture
def archive(tmp_path, empty_cache, monkeypatch):
    """A small source distribution that is already downloaded, and a pin for it, saved as Windows would."""
    readme = tmp_path / "toy_host-1.0/tree/README"
    readme.parent.mkdir(parents=True)
    readme.write_text("the host")
    path = empty_cache / "sources/toy_host-1.0.tar.gz"
    shutil.make_archive(str(path).removesuffix(".tar.gz"), "gztar", tmp_path, "toy_host-1.0")
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    pin = f'commit = "abc"\npackage = "toy-host"\nversion = "1.0"\nsha256 = "{digest}"\ntree = "tree"\n'
    (tmp_path / "PIN").write_text(pin, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setattr(layout, "PIN", tmp_path / "PIN")
    return path


def test_the_archive_is_unpacked_once(archive):
    assert (sdist_dir() / "tree/README").read_text() == "the host"
    archive.unlink()
    assert (sdist_dir() / "tree/README").exists()


def test_a_wrong_hash_unpacks_nothing(archive, empty_cache):
    archive.write_bytes(archive.read_bytes() + b"\0")
    with pytest.raises(UserError, match=r"not the pinned .*; delete it"):
        sdist_dir()
    assert not list(empty_cache.rglob("README"))


def test_a_failed_download_is_one_line(archive, monkeypatch):
    archive.unlink()
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    with pytest.raises(UserError, match=r"^cannot fetch toy-host 1\.0.*try again\.$"):
        sdist_dir()
    assert not archive.exists()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"abc"', "abc", "not TOML.*line 1"),
        ('"1.0"', "1.0", "wrong or missing 'version'"),
        ("commit", "comit", "wrong or missing 'comit'"),
        ('tree = "tree"', "", "wrong or missing 'tree'"),
        ('"tree"', '"vendor"', "has no toy_host-1.0/vendor"),
        ('"1.0"', '"2.0"', "has no toy_host-2.0/tree"),  # the old hash finds the old archive's folder
    ],
)
@pytest.mark.usefixtures("archive")
def test_a_slip_in_moving_the_pin_is_named(old, new, cause):
    sdist_dir()
    layout.PIN.write_bytes(layout.PIN.read_bytes().replace(old.encode(), new.encode()))
    with pytest.raises(UserError, match=cause):
        sdist_dir()
