"""What a check could not honour, or would pass on whatever happened, is refused before any work."""

import shlex

import pytest
from click.testing import CliRunner

from ggml_flashrt.checks.soundness import check_sound_model
from ggml_flashrt.cli.main import cli
from ggml_flashrt.host.check_flags import require_check_flags
from ggml_flashrt.models.inspect import check_model


@pytest.fixture
def refused(tmp_path, monkeypatch, tiny_model, empty_cache):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good.gguf").symlink_to(tiny_model("llama"))
    whole = tiny_model("llama").read_bytes()
    (tmp_path / "zeros.gguf").write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    (tmp_path / "text").write_text("Some text.")

    def invoke(line):
        done = CliRunner().invoke(cli, shlex.split(line))
        assert (done.exit_code, done.stdout) == (2, ""), done.output
        assert not empty_cache.exists()
        return done.stderr

    return invoke


@pytest.mark.parametrize(
    "command",
    [
        "qualify --server-flags '{}'",
        "served-bench -m good.gguf -- {}",
        "soak -m good.gguf -- {}",
        "quality tasks text -m good.gguf -- {}",
    ],
)
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-t 1 -m other.gguf", "-m would serve another model"),
        ("--hf_repo a/b", "--hf-repo would serve another model"),
        ("--fim-qwen-3b-default", "another model"),
        ("--port 8080", "--port has no effect"),
        ("--api-key k", "keep the check from its server"),
    ],
)
def test_server_flags(refused, command, flags, cause):
    assert cause in refused(command.format(flags))


def test_flags_that_only_look_alike_pass():
    assert (
        require_check_flags(shlex.split("-md draft.gguf -mg 0 --model-draft d --mmproj p -hfd a/b --metrics")) is None
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("soak -m good.gguf --set LLAMA_ARG_MODEL=other.gguf", "another model"),
        ("qualify --set LLAMA_API_KEY=k", "keep the check from its server"),
        ("calibrate -m good.gguf -f text -n 99999999999", "range"),
        ("served-bench -m good.gguf --requests 99999999", "range"),
        ("served-bench -m good.gguf --clients 1,99999999", "range"),
    ],
)
def test_settings_and_counts(refused, line, cause):
    assert cause in refused(line)


@pytest.mark.parametrize(
    "line",
    [
        "qualify --update-golden -m zeros.gguf",
        "calibrate -m zeros.gguf",
        "calibrate -m good.gguf --reference zeros.gguf",
        "host-reference -m zeros.gguf",
        "served-bench -m zeros.gguf",
        "quality logits -m zeros.gguf --reference good.gguf",
        "quality logits -m good.gguf --reference zeros.gguf",
    ],
)
def test_a_model_whose_download_stopped(refused, line):
    assert "zeros.gguf has only zeros from" in refused(line)


def test_padding_at_the_end_of_a_matrix_is_no_stopped_download(tiny_model, tmp_path):
    whole, last = (
        tiny_model("llama").read_bytes(),
        max(
            (tensor for tensor in check_model(tiny_model("llama")).tensors if len(tensor.shape) > 1),
            key=lambda t: t.offset,
        ),
    )
    (tmp_path / "padded.gguf").write_bytes(whole[: last.offset + last.nbytes // 2].ljust(len(whole), b"\0"))
    assert check_sound_model(tmp_path / "padded.gguf").architecture == "llama"


def test_a_misspelt_switch_is_refused(host):
    done = CliRunner().invoke(cli, ["qualify", "--catalog", "--set", "GGML_FLASHRT_NO_OPORJ=1"])
    assert done.exit_code == 2 and "did you mean GGML_FLASHRT_NO_OPROJ?" in done.stderr
