"""No command writes over one of its inputs."""

import shutil

import click
import pytest
from click.testing import CliRunner

from ggml_flashrt.cli.main import cli
from ggml_flashrt.cli.options import PATH
from ggml_flashrt.cli.qualify import BINDINGS, PINS
from ggml_flashrt.files import atomic_output
from ggml_flashrt.text import read_text_file


@pytest.fixture
def refused(tmp_path, monkeypatch, tiny_model, empty_cache):
    """A function that runs a command among files of every kind, which must stay as they are, and gives its error."""
    monkeypatch.chdir(tmp_path)
    for name in ("M.GGUF", "model", "part-00001-of-00002.gguf"):
        (tmp_path / name).symlink_to(tiny_model("llama"))
    for name in ("in.txt", "in.html", "in.png", "r.json.partial", "part-00002-of-00002.gguf"):
        (tmp_path / name).write_text("some text")
    (tmp_path / "soft").symlink_to("in.txt")
    (tmp_path / "hard").hardlink_to(tmp_path / "in.txt")
    (tmp_path / "shard").hardlink_to(tmp_path / "part-00002-of-00002.gguf")
    (tmp_path / "here").symlink_to(".")
    shutil.copy(PINS, tmp_path)
    (tmp_path / "bindings").mkdir()
    shutil.copy(BINDINGS / "llama.yaml", tmp_path / "bindings")

    def state():
        return {path: path.lstat().st_ino for path in (*tmp_path.iterdir(), *tmp_path.glob("bindings/*"))}

    def invoke(line, command=cli):
        before, done = state(), CliRunner().invoke(command, line.split())
        assert (done.exit_code, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.output
        assert state() == before
        return done.stderr

    return invoke


@pytest.mark.parametrize("name", ["in.txt", "./in.txt", "soft", "hard", "here/in.txt"])
@pytest.mark.parametrize("line", ["-f in.txt --json {}", "--json in.txt -f {}"])
def test_under_any_name_and_in_either_order(refused, line, name):
    assert "--json would write over" in refused(f"logit-identity -m model {line.format(name)}")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("compare -m M.GGUF --json M.GGUF", "named like a model"),
        ("compare -m model --json model", "the file of --model"),
        ("compare --json model", "holds a model"),
        ("compare -m part-00001-of-00002.gguf --json shard", "part-00002-of-00002.gguf"),
        ("compare --report new.html --json here/new.html", "would write over"),
        ("compare --set FRT_FP8=in.txt --json hard", "--set FRT_FP8"),
        ("batched-bench -m model --plot in.png --json in.png", "would write over"),
        ("host-reference -m model -f r.json.partial --json r.json", "r.json.partial"),
        ("quality arrays in.png in.html in.txt --json soft", "the file of CANDIDATE"),
        ("quality tasks in.txt -m model --json hard", "the file of FILE"),
        ("qualify --pins pins.yaml --json pins.yaml", "the file of --pins"),
        ("qualify --bindings bindings --json bindings/llama.yaml", "an input"),
        ("served-bench -m model --json soft -- --chat-template-file in.txt", "--chat-template-file"),
        ("soak -m model --json hard -- --lora-scaled other:1,in.txt:0.5", "--lora-scaled"),
        ("soak -m model -- --log-file M.GGUF", "--log-file would write over"),
    ],
)
def test_every_kind_of_input_and_output(refused, line, cause):
    assert cause in refused(line)


@pytest.mark.parametrize("source", ["in.txt", "in.html"])
def test_a_command_is_guarded_without_asking_for_it(refused, tmp_path, source):
    @click.command()
    @click.argument("src", type=PATH)
    @click.argument("out", type=PATH)
    def convert(src, out):
        with atomic_output(out) as temporary:
            temporary.write_text(read_text_file(tmp_path / "in.txt"))

    assert "also an input" in refused(f"{source} hard", convert)
    assert CliRunner().invoke(convert, [source, "in.png"]).exit_code == 0
