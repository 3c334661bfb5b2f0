"""`serve` starts in every way that llama-server does."""

import os
import re
import socket
import ssl
import subprocess

import pytest

from ggml_flashrt import __version__
from ggml_flashrt.serving.model import downloaded_model

SMALL = ("--port", 0, "-c", 512)


def test_variables_name_the_model_and_the_port(serve, tiny_model):
    with serve("-c", 512, LLAMA_ARG_MODEL=tiny_model("llama"), LLAMA_ARG_PORT=0) as server:
        assert server.log.count(f"ggml-flashrt {__version__}") == 1
        assert server.ask("/props")["model_path"] == str(tiny_model("llama"))
        assert len(server.tokens()) == 4


def test_config_ini_names_the_model_and_the_address_and_yields_to_the_rest(serve, run, config, tiny_model):
    with socket.create_server(("127.0.0.2", 0)) as holder:
        port = holder.getsockname()[1]
        config.write_text(f"host = 127.0.0.2\r\nm = {tiny_model('llama')} ; mine\r\n[*]\r\nport={port}\r\nm=no.gguf")
        assert f"port {port} on 127.0.0.2 is in use" in run("ggml-flashrt", "serve").stderr
        with serve("--ctx_size", 512, LLAMA_ARG_PORT=0) as server:
            assert server.url.startswith("http://127.0.0.2:")
            assert server.ask("/props")["model_path"] == str(tiny_model("llama"))


def test_two_servers_share_a_port_with_an_underscore_flag(serve, tiny_model):
    flags = ("-m", tiny_model("llama"), "-c", 512, "--reuse_port", "--port")
    with serve(*flags, 0) as first, serve(*flags, first.url.rpartition(":")[2]) as second:
        assert second.url == first.url


def test_hf_downloads_from_the_hub_and_then_starts_offline(serve, hub):
    settings = {"--hf-repo": f"{hub.repository}:nvfp4"}
    assert downloaded_model(settings) is None
    with serve("-hf", hub.repository, *SMALL) as server:
        path, tokens = server.ask("/props")["model_path"], server.tokens()
    assert path.startswith(os.environ["LLAMA_CACHE"]) and len(tokens) == 4
    assert str(downloaded_model(settings).files[0]) == path
    assert downloaded_model({"--hf-repo": f"{hub.repository}:Q8_0"}) is None
    with serve("--offline", *SMALL, LLAMA_ARG_HF_REPO=hub.repository, MODEL_ENDPOINT=f"{hub.url}/gone") as server:
        assert server.tokens() == tokens


def test_beside_a_url_m_names_a_file_that_does_not_exist_yet(serve, hub, tiny_model, tmp_path):
    with serve("-m", tmp_path / "new.gguf", "--model_url", hub.file_url, *SMALL):
        assert (tmp_path / "new.gguf").read_bytes() == tiny_model("llama").read_bytes()


@pytest.mark.parametrize("flag", ["--models-dir", "--models-preset"])
def test_a_router_loads_patched_servers(serve, tiny_model, tmp_path, flag):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/mine.gguf").symlink_to(tiny_model("llama"))
    (tmp_path / "preset.ini").write_text(f"[mine]\nmodel = {tiny_model('llama')}\n")
    with serve(flag, tmp_path / ("models" if flag == "--models-dir" else "preset.ini"), "--metrics", *SMALL) as server:
        assert len(server.tokens(model="mine")) == 4
        router, child = server.ask("/props"), server.ask("/props?model=mine")
        assert router["role"] == "router" and child["model_alias"] == "mine"
        assert router["flashrt"]["version"] == child["flashrt"]["version"] == __version__
        assert server.ask("/metrics?model=mine").count("\nflashrt:active{") == 1


def test_with_no_model_it_is_a_router(serve):
    with serve("--port", 0) as server:
        assert server.ask("/props")["role"] == "router"


def test_tls(serve, tiny_model, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    names = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate, *names]
    subprocess.run(make, check=True, capture_output=True)
    with serve("-m", tiny_model("llama"), "--ssl-key-file", key, "--ssl-cert-file", certificate, *SMALL) as server:
        assert server.url.startswith("https://")
        assert len(server.tokens(tls=ssl.create_default_context(cafile=certificate))) == 4


@pytest.mark.parametrize(
    ("flag", "answer"),
    [
        ("--version", f"\nggml-flashrt {__version__}\n"),
        ("--list_devices", "Available devices"),
        ("-h", "--ctx-size"),
        ("--cache-list", "number of models in cache: 0"),
        ("--help", "--require-gpu"),
    ],
)
def test_an_inquiry_needs_no_model_and_no_port(host, run, flag, answer):
    done = run("ggml-flashrt", "serve", flag, LLAMA_ARG_MODEL="missing.gguf")
    assert done.returncode == 0 and answer in done.stdout + done.stderr


@pytest.mark.gpu
def test_windows_are_counted_on_this_gpu(serve, tiny_model):
    with serve("-m", tiny_model("flint"), "--port", 0, "-c", 512, "--metrics", "--require-gpu") as server:
        assert re.search(r"windows take (9\d|100)% ", server.log)
        assert server.ask("/props")["flashrt"]["active"]
        assert server.tokens(backend_sampling=True, samplers=["temperature", "top_k"]) == server.tokens()
        assert re.search(r'flashrt:window_launches_total{window="moeffn"} [1-9]', server.ask("/metrics"))
