"""What the patched llama-server has that stock lacks, with no `serve` in front."""

import os
import re
import subprocess
from itertools import product
from pathlib import Path

import pytest

from ggml_flashrt import __version__
from ggml_flashrt.host.rig import DISABLE_ALL

REQUIRE_GPU = "GGML_FLASHRT_REQUIRE_GPU"
SAMPLERS = ("temperature", "top_k", "top_p", "min_p", "penalties")


@pytest.fixture
def command(host, tiny_model):
    return [host.flashrt / "llama-server", "-m", tiny_model("llama"), "--port", "0", "-c", "512", "-np", "1"]


@pytest.fixture
def overlay(tmp_path, compile_library):
    return compile_library(Path(__file__).with_name("overlay_counts.c"), tmp_path / "overlay.so", "-ldl")


def samples(server):
    return dict(re.findall(r"^(flashrt:\S+) (\d+)$", server.ask("/metrics"), re.MULTILINE))


def test_backend_samplers_answer_in_any_order(started, command):
    with started(command) as server:
        greedy = server.tokens(n_predict=2)
        chains = [[*rest[:at], "temperature", *rest[at:]] for rest in product(SAMPLERS, repeat=2) for at in range(3)]
        chains += [["temperature", "top_k"], ["top_k"] * 3 + ["temperature"], ["top_p", "penalties"] * 200 + ["temp"]]
        # A penalty too small to change the likeliest token still builds its nodes.
        fields = {"n_predict": 2, "backend_sampling": True, "presence_penalty": 1e-9}
        for chain in chains:
            assert server.tokens(samplers=chain, **fields) == greedy, chain
        assert server.tokens(top_k=1_000_000, **fields) == greedy
        assert len(server.tokens(samplers=["top_p", "top_k", "top_p", "top_k"], temperature=1, **fields)) == 2


def test_props_and_metrics_show_the_overlay(started, command, overlay):
    variables = {"LD_PRELOAD": overlay, REQUIRE_GPU: 1, "GGML_FLASHRT_NO_B_QKV": 1, "GGML_FLASHRT_NO_ATTN": 0}
    with started([*command, "--metrics"], **variables) as server:
        expected = {"version": __version__, "active": True, "switches": ["GGML_FLASHRT_NO_B_QKV"]}
        assert server.ask("/props")["flashrt"] == expected
        for scrape in ("1", "2"):
            assert samples(server) == {
                f'flashrt:active{{version="{__version__}"}}': "1",
                'flashrt:window_launches_total{window="qkv"}': scrape,
                'flashrt:window_launches_total{window="b_attn"}': "5000000000",
            }
        assert "\nllamacpp:prompt_tokens_total 0\n" in server.ask("/metrics")


@pytest.mark.parametrize("switch", [DISABLE_ALL, "GGML_CUDA_DISABLE_FUSION"])
def test_a_disabled_overlay_is_not_active_and_metrics_stay_opt_in(started, command, overlay, switch):
    with started(command, LD_PRELOAD=overlay, **{switch: 1}) as server:
        assert server.ask("/props")["flashrt"]["active"] is False
        assert "--metrics" in server.ask("/metrics", status=501)["error"]["message"]


def test_without_a_gpu_it_is_not_active(started, command):
    with started([*command, "--metrics"], CUDA_VISIBLE_DEVICES="") as server:
        assert server.ask("/props")["flashrt"] == {"version": __version__, "active": False, "switches": []}
        assert set(samples(server).values()) == {"0"}


@pytest.mark.parametrize("flags", [None, ["-ngl", "0"], ["--device", "none"]])
def test_a_required_gpu_must_be_there_and_in_use(command, overlay, flags):
    variables = {"LD_PRELOAD": str(overlay)} if flags else {"CUDA_VISIBLE_DEVICES": ""}
    environment = os.environ | variables | {REQUIRE_GPU: "1"}
    done = subprocess.run([*command, *(flags or [])], env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and "no CUDA GPU would be used" in done.stdout + done.stderr


@pytest.mark.parametrize(("moment", "router"), [("start", False), ("lock", False), ("start", True)])
def test_a_signal_stops_it_whenever_it_comes(command, compile_library, tmp_path, moment, router):
    sender = compile_library(Path(__file__).with_name("untimely_signal.c"), tmp_path / "sender.so", "-ldl")
    environment = os.environ | {"LD_PRELOAD": str(sender), "SIGNAL_AT": moment}
    line = [command[0], "--port", "0"] if router else command
    done = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "cleaning up before exit" in done.stdout + done.stderr
