"""`doctor`'s answer to "will it gain?". The measurements here are made up."""

import pytest

from ggml_flashrt.bench.floor import floor_speed
from ggml_flashrt.bench.runner import Row, Speed
from ggml_flashrt.bench.sweeps import Point
from ggml_flashrt.doctor.cards import SPECIFICATIONS, Card, find_card
from ggml_flashrt.doctor.forecast import MEASURED, Forecast, read_measured
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.graph import H100, Match, Matching, Node
from ggml_flashrt.host.kv_cache import F16_CACHE, KvCache
from ggml_flashrt.models.inspect import check_model
from ggml_flashrt.results.gains import WORKS, Gain

POINT = Point("", "", 0, 1, 1, 0)


def matching(percent, *others):
    """Of two products, windows take the first."""
    sizes = ((percent, "nvfp4"), (100 - percent, "q4_K"))
    nodes = [Node("", "MUL_MAT", True, False, [], 0, 0, *size) for size in sizes]
    return Matching(nodes, [Match(window, 0, 0, {}, False) for window in ("matvec", *others) if percent], [])


def gain(name, share, architecture="llama"):
    """Stock spends 3 ms beyond a floor of 1 ms, and FlashRT 1 ms."""
    row = Row(POINT, Speed.of([250]), Speed.of([500]), 2, 1000)
    return Gain(name, "a GPU", architecture, 3, ["NVFP4"], F16_CACHE, share, True, dict.fromkeys(WORKS, row))


@pytest.fixture
def forecast(tiny_model):
    model = check_model(tiny_model("llama"))

    def lines(one_token, measured, floor=1000, memory=0, with_f16=None, cache=F16_CACHE):
        card = Card("card", H100, floor / floor_speed(model, POINT, 1), memory)
        both = (one_token, one_token)
        return "\n".join(map(" ".join, Forecast(model, card, cache, *both, with_f16 or both, measured).lines()))

    return lines


@pytest.mark.parametrize(("floor", "said"), [(1000, "about 2.0x"), (250, "about 1.4x"), (10, "little or no gain")])
def test_the_estimate_shrinks_on_slower_memory_and_is_labelled(forecast, floor, said):
    text = forecast(matching(90), [gain("far", 0.2), gain("near", 0.95), gain("alien", 0.9, "flint")], floor)
    assert f"at most {floor:,} tok/s" in text
    assert "nearest near (" in text
    assert f"estimate {said} at one token. This is an estimate" in text


@pytest.mark.parametrize("measured", [[], [gain("far", 0.2)], [gain("alien", 0.9, "flint")]])
def test_an_unlike_measurement_gives_no_estimate(forecast, measured):
    assert "estimate none" in forecast(matching(90), measured)


def test_a_file_that_no_window_takes_is_shown_a_better_one(forecast):
    text = forecast(matching(0), [gain("better", 0.9)])
    assert all(
        part in text for part in ("estimate no gain", "stock are Q4_K", "90% of a file like better", "--against")
    )


def test_a_cache_that_loses_windows_and_a_file_that_is_too_large_are_named(forecast):
    with_f16 = (matching(95, "attn"), matching(95, "p_attn"))
    text = forecast(matching(95), [], memory=1, with_f16=with_f16, cache=KvCache("q5_0", "q5_0"))
    assert "a cache of q5_0 loses attn at one token; choose" in text
    assert "a cache of q5_0 loses p_attn in prefill" in text
    assert "do not fit" in text
    assert forecast(matching(95), [], memory=1 << 30).count("advice") == 1


def test_the_committed_measurements_open():
    assert len(read_measured()) == len(list(MEASURED.glob("*.json")))


@pytest.mark.parametrize(
    ("given", "name"),
    [
        *((name, name) for name in SPECIFICATIONS),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA A100-SXM4-40GB", "A100 40GB"),
        ("NVIDIA GeForce RTX 5090", "RTX 5090"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "RTX PRO 6000"),
        ("NVIDIA Jetson AGX Thor", "Thor"),
        ("rtx3090ti", "RTX 3090 Ti"),
    ],
)
def test_a_gpu_is_found_by_its_usual_names(given, name):
    assert find_card(given).name == name


@pytest.mark.parametrize("given", ["", "RTX 5090 Laptop GPU", "RTX 4080 SUPER", "Radeon 7900", "H100 H200"])
def test_no_other_gpu_stands_in_for_an_unknown_one(given):
    with pytest.raises(UserError, match="name one of"):
        find_card(given)
