"""The gates' files as people save them, and bad input."""

import pytest
from click.testing import CliRunner

from ggml_flashrt.cli.qualify import BINDINGS, qualify
from ggml_flashrt.errors import UserError
from ggml_flashrt.gates.bindings import read_bindings

TEXT = (BINDINGS / "llama.yaml").read_text()


def test_a_bom_crlf_and_comments_change_nothing(tmp_path):
    (tmp_path / "llama.yaml").write_bytes(f"# Größe\n---\n{TEXT}".replace("\n", "  # so\r\n").encode("utf-8-sig"))
    assert read_bindings(tmp_path, ()) == read_bindings(BINDINGS, ("llama",))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("segments:", "segmnets:", "the key 'segmnets' is unknown; use one of preset, segments"),
        ("  LM head:", "  attention:", "the key 'attention' appears twice"),
        ("version: 1", "version: 2", "this release reads only files with `version: 1`"),
        ("/binding", "/pins", "this release reads only files with `format: ggml-flashrt/binding`"),
        ("llama-server", "grpc", "'grpc' is unknown; use one of llama-server"),
        ("embd: 1", "embd: one", "'one' is not a whole number"),
        ("[qkv, b_qkv, p_qkv]", "qkv", "a list belongs here"),
        ("reason: a lookup", "reason: # a lookup", "text belongs here"),
        ("reason: a lookup", "graphs: [] # a lookup", "the key 'reason' is missing"),
        ("  protocol", "\tprotocol", "found character"),
        ("preset:", "\x1apreset:", "YAML allows no control character"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, old, new, cause):
    (tmp_path / "llama.yaml").write_text(TEXT.replace(old, new, 1))
    line = TEXT.count("\n", 0, TEXT.index(old)) + 1
    with pytest.raises(UserError) as refusal:
        read_bindings(tmp_path, ())
    assert refusal.value.message.startswith(f"{tmp_path / 'llama.yaml'}, line {line}: {cause}")


def test_a_yml_file_is_read_too_and_never_dropped_for_its_twin(tmp_path):
    (tmp_path / "llama.yml").write_text(TEXT)
    (tmp_path / "flint.yaml").write_text((BINDINGS / "flint.yaml").read_text())
    assert read_bindings(tmp_path, ()) == read_bindings(BINDINGS, ("flint", "llama"))
    (tmp_path / "llama.yaml").write_text(TEXT)
    with pytest.raises(UserError, match="bind the same family"):
        read_bindings(tmp_path, ())


def test_a_binding_cannot_borrow_another_familys_preset(tmp_path):
    (tmp_path / "flint.yaml").write_text(TEXT)
    with pytest.raises(UserError, match="llama-tiny is no flint model"):
        read_bindings(tmp_path, ())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--family", "mamba"], "has no mamba.yaml"),
        (["--bindings", "no such folder"], "holds no FAMILY.yaml"),
        (["--pins", "no such file"], "cannot read no such file"),
        (["--url", "8080"], "should look like http://"),
        (["--server-flags", "-a 'b"], "cannot split the server flags"),
        (["--family", "pi05", "--server-flags", "-t 1"], "use no server"),
        (["--catalog", "--e2e"], "--catalog runs no gate"),
    ],
)
def test_bad_options_get_status_2(words, cause):
    done = CliRunner().invoke(qualify, words)
    assert (done.exit_code, done.stdout) == (2, "")
    assert cause in done.stderr
