"""Drafted rounds of the patched server against stock's: the same drafts, verdicts, tokens and probabilities."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import pytest

from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.rig import DISABLE_ALL
from ggml_flashrt.models.synth import synthesize
from kit.drafting import SMALL_HYBRID, Served, drafters, serve

EXACT = {"GGML_FLASHRT_NO_BATCHED": "1"}
FLAGS = ["-ctk", "q8_0", "-ctv", "q8_0", "-lv", "4"]
# Random weights accept no draft of MTP, so the server draws its verdicts. An unsure draft ends early.
UNSURE = ["--spec-synth-len", "2.5", "--spec-draft-p-min", "0.14"]
CASES = {
    "mtp": ("mtp", [], {}),
    "mtp-of-any-length": ("mtp", UNSURE, {"temperature": 0.8, "n_probs": 0}),
    "model": ("model", [], {}),
    "n-grams": ("n-grams", ["-kvu"], {}),
}
ON_DEVICE = re.compile(r"llama_io_write_device: allocated")


@pytest.fixture(scope="module")
def served(host: Builds, tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Served]:
    model = tmp_path_factory.mktemp("drafts") / "model.gguf"
    synthesize(SMALL_HYBRID, model)

    def run(build: Path, case: str, **switches: str) -> Served:
        drafter, flags, fields = CASES[case]
        return serve(host, build, model, [*drafters(model)[drafter], *FLAGS, *flags], EXACT | switches, **fields)

    return run


def graphs_reused(done: Served) -> int:
    return int(re.findall(r"graphs reused = +(\d+)", done.log)[-1])


@pytest.mark.parametrize("case", CASES)
def test_rounds_match_stock(host: Builds, served: Callable[..., Served], case: str) -> None:
    stock, patched = served(host.stock, case), served(host.flashrt, case)
    assert replace(patched, log="") == replace(stock, log="")
    assert stock.accepted < stock.drafted and (stock.accepted or case == "mtp")
    assert len(ON_DEVICE.findall(patched.log)) == {"model": 2, "n-grams": 1}.get(case, 0)
    if case != "mtp":  # its steps all have one width
        assert graphs_reused(patched) > graphs_reused(stock)


def test_switched_off_does_what_stock_does(host: Builds, served: Callable[..., Served]) -> None:
    stock, patched = served(host.stock, "n-grams"), served(host.flashrt, "n-grams", **{DISABLE_ALL: "1"})
    assert (patched.answers, graphs_reused(patched)) == (stock.answers, graphs_reused(stock))
    assert not ON_DEVICE.search(patched.log)
