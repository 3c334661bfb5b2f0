"""`serve` reads flags, variables and config.ini as the host does."""

import re
import subprocess

import pytest

from ggml_flashrt.errors import UserError
from ggml_flashrt.serving import config as config_module
from ggml_flashrt.serving.model import local_path
from ggml_flashrt.serving.settings import INQUIRIES, OPTIONS, RECIPES, read_settings


@pytest.fixture
def read(config):
    def read_with(text="", flags="", **variables):
        config.write_bytes(text.encode())
        return read_settings(flags.split(), {"XDG_CONFIG_HOME": str(config.parent.parent), **variables})

    return read_with


def test_the_options_are_the_hosts(host):
    usage = subprocess.run([host.flashrt / "llama-server", "-h"], capture_output=True, text=True).stdout
    hosts = {}
    for entry in re.split(r"\n(?=-)", usage):
        if head := re.match(r"((?:-[\w.-]+, +)*-[\w.-]+)( \S)?", entry):
            variable = re.search(r"\(env: LLAMA_ARG_(\w+)\)", entry)
            hosts[frozenset(re.split(", +", head[1]))] = (variable[1] if variable else "", not head[2], entry)
    for option in OPTIONS:
        assert hosts[frozenset(f"{option.flags} {option.negations}".split())][:2] == (option.variable, option.switch)
    flags = frozenset().union(*hosts)
    assert flags >= set(INQUIRIES)
    downloading = {
        flag for names, (*_, entry) in hosts.items() for flag in names if "download weights" in " ".join(entry.split())
    }
    assert downloading and downloading == set(filter(RECIPES.fullmatch, flags))


def test_flags_override_variables_and_those_the_users_file_and_that_the_systems(read, monkeypatch, tmp_path):
    (tmp_path / "system.ini").write_text("ub = 1\nport = 1\nhost = a\nmodel = a.gguf\n")
    monkeypatch.setattr(config_module, "SYSTEM_CONFIG", tmp_path / "system.ini")
    settings = read(
        "[*]\nubatch-size = 2\nport = 2\nLLAMA_ARG_HOST = b",
        "--ubatch_size 4",
        LLAMA_ARG_UBATCH="3",
        LLAMA_ARG_PORT="3",
    )
    assert settings == {"--ubatch-size": "4", "--port": "3", "--host": "b", "--model": "a.gguf"}


CONFIGS = {
    "c=768\n[*]\nc=512": 768,
    "[*]\rc = 512\t# a comment\r[a-model]\rc = 768\r": 512,
    "c=768\n[default]\n[*]\nc=512": 512,
    "ctx-size=512\nc=768\nctx_size=1024\nversion = 1\n  ; indented\n": 512,
}


@pytest.mark.parametrize("text", CONFIGS)
def test_a_file_means_the_same_to_the_host(host, started, read, tiny_model, text):
    """The server shows its context, which stands in for the ubatch here."""
    as_ubatch = text.replace("ctx", "ubatch").replace("c=", "ub=").replace("c =", "ub =")
    assert read(as_ubatch) == {"--ubatch-size": str(CONFIGS[text])}
    read(text)
    with started([host.flashrt / "llama-server", "-m", tiny_model("llama"), "--port", 0, "-np", 1]) as server:
        assert server.ask("/props")["default_generation_settings"]["n_ctx"] == CONFIGS[text]


@pytest.mark.parametrize("text", ["\ufeffport = 1", "[*]\n  port = 1", "port: 1", "\0p\0o\0r\0t"])
def test_a_file_that_the_host_cannot_read_is_refused_with_its_line(host, read, config, text):
    with pytest.raises(UserError, match=re.escape(f"{config}, line {text.count(chr(10)) + 1}: ")):
        read(text)
    done = subprocess.run([host.flashrt / "llama-server", "--version"], capture_output=True, text=True)
    assert "failed to parse" in done.stderr


def test_switches_and_lists(read):
    assert read(LLAMA_ARG_REUSE_PORT="0") == {}
    assert read(LLAMA_ARG_REUSE_PORT="true") == read("reuse-port = false") == {"--reuse-port": "1"}
    off = [read(flags="-nkvo"), read("no-kv-offload = on"), read("kvo = 0"), read(LLAMA_ARG_NO_KV_OFFLOAD="")]
    assert off == [{"--kv-offload": "0"}] * 4
    assert read(flags="--kv_offload", LLAMA_ARG_KV_OFFLOAD="off") == {"--kv-offload": "1"}
    assert read("lora = a", "--lora b,c -m --port") == {"--lora": "a,b,c", "--model": "--port"}


@pytest.mark.parametrize("flags", ["", "-m a.gguf -hf a/b", "-m a.gguf -dr gemma3", "-m a.gguf --gpt-oss-20b-default"])
def test_no_file_is_checked_that_the_server_will_not_load(read, flags):
    assert local_path(read(flags=flags)) is None
