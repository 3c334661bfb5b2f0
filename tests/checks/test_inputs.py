"""What the checks read: text, fire counts and a model's tensors."""

import pytest

from ggml_flashrt.errors import UserError
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.stats import fire_counts
from ggml_flashrt.text import read_text_file

TEXT = "Größe\nzwei\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_is_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding=encoding, newline=newline)
    assert read_text_file(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEXT.encode("utf-16"), "not UTF-8"),
        (TEXT.encode("cp1252"), "not UTF-8"),
        ("plain".encode("utf-16-le"), "NUL bytes"),
        (b" \r\n", "no text"),
    ],
)
def test_other_files_are_refused(tmp_path, content, cause):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read_text_file(tmp_path / "text")


def test_fire_counts_add_up_over_contexts():
    log = "frt-stats moeffn fired=2 act_q8=1\nfrt-stats qkv fired=0\nnoise\nfrt-stats moeffn fired=3 act_q8=1\n"
    assert fire_counts(log) == {"moeffn": 5}


def test_an_api_key_is_neither_recorded_nor_passed_on(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_API_KEY", "a secret")
    rig = Rig(Builds(tmp_path))
    assert "LLAMA_API_KEY" not in rig.variables() | rig.environment(tmp_path, {})
