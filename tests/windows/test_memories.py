"""Recurrent states and quantized caches hold what stock's do. Without a GPU this checks the host patches."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from ggml_flashrt.checks.reference_runs import REFERENCE_ON
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.kv_cache import KvCache
from ggml_flashrt.host.process import call_in_process
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.stats import STATS_ON
from ggml_flashrt.models.published import ALL_PRESETS
from kit import memories
from kit.cases import tiny
from kit.judges import Verdict, agrees_with_reference, all_fired, distances, same_bits, within_spread
from kit.memories import Play
from kit.trials import TRIAL_MARK, Outcome

DELTA_NET, MAMBA = ALL_PRESETS["qwen35-35b-tiny"], ALL_PRESETS["nemotron-30b-tiny"]
DENSE = tiny("llama", layers=2, ffn_width=256)
SLIDING = tiny("flint", layers=3, dense_layers=3, ffn_width=256, sliding_window=32)
WIDE_SLIDING = replace(ALL_PRESETS["gemma4-31b-tiny"], layers=2, pattern="SA", ffn_width=256, sliding_window=32)
CACHES = (*(KvCache(name, name) for name in ("q8_0", "q4_0", "bf16")), KvCache("q8_0", "q4_0"), KvCache("f16", "q8_0"))

STATES = [
    Play(scenario, preset, unified=unified)
    for preset in (DELTA_NET, MAMBA)
    for scenario, unified in (
        (memories.drafts_of_each_width, False),
        (memories.drafts_of_several_sequences, False),
        (memories.saved_and_restored, False),
        (memories.rewound_to_checkpoints, False),
        (memories.forks, True),
        (memories.new_sequences, False),
        (memories.changing_company, True),
    )
]
QUANTIZED = [
    play
    for cache in CACHES
    for play in (
        Play(memories.context_shift, DENSE, cache),
        Play(memories.context_shift, MAMBA, cache),  # the host cannot shift Qwen3.5's multi-section RoPE
        Play(memories.drafts_of_one_width, DELTA_NET, cache),
        Play(memories.saved_and_restored, DENSE, cache),
        *(Play(memories.slots_past_the_window, SLIDING, cache, unified) for unified in (False, True)),
        *[Play(memories.slots_past_the_window, WIDE_SLIDING, cache)] * (cache.k == "q8_0"),
    )
]
# With a window that must take steps of one token, and those that must take batches and answer to the reference.
each_group = pytest.mark.parametrize(
    ("plays", "exact", "reordered"),
    [(STATES, "recurrent", ["b_recurrent"]), (QUANTIZED, "attn", ["b_qkv", "b_attn"])],
    ids=["states", "quantized"],
)
Player = Callable[[Path, Iterable[Play], dict[str, str]], dict[Play, Outcome]]


def name(play: Play) -> str:
    return f"{play.scenario.__name__}, {play.preset.family}, {play.cache}{', unified' * play.unified}"


@pytest.fixture
def player(host: Builds, model_file: Callable) -> Player:
    def play_in_one_process(build: Path, plays: Iterable[Play], switches: dict[str, str]) -> dict[Play, Outcome]:
        files = {play: model_file(play.preset) for play in plays}
        work = partial(memories.play_each, [*files.items()])
        done = call_in_process(Rig(host), build, work, STATS_ON | switches | {"OPENBLAS_NUM_THREADS": "1"})
        logs = done.log.split(TRIAL_MARK)[1:]
        return {play: Outcome(rows, log=log) for play, rows, log in zip(files, done.result, logs, strict=True)}

    return play_in_one_process


@each_group
def test_exact_level_has_stocks_bits(
    host: Builds, player: Player, verdict: Verdict, plays: list[Play], exact: str, reordered: list[str]
) -> None:
    stock, ours = (player(build, plays, {"GGML_FLASHRT_NO_BATCHED": "1"}) for build in (host.stock, host.flashrt))
    for play in plays:
        verdict.add(name(play), same_bits(stock[play].rows, ours[play].rows))
        verdict.add(name(play), all_fired(ours[play], [exact] if host.devices else []))
    verdict.conclude()
    apart = [stock[play].rows.tobytes() for play in plays if not play.unified]
    assert len(set(apart)) == len(apart), "a cache's type changed nothing"


@pytest.mark.gpu
@each_group
def test_reordered_level_has_no_bad_value(
    host: Builds, player: Player, verdict: Verdict, plays: list[Play], exact: str, reordered: list[str]
) -> None:
    for play, ours in player(host.flashrt, plays, REFERENCE_ON).items():
        verdict.add(name(play), agrees_with_reference(ours, reordered))
    verdict.conclude()


@pytest.mark.gpu
@each_group
def test_reordered_level_is_close_to_stock(
    host: Builds, player: Player, verdict: Verdict, plays: list[Play], exact: str, reordered: list[str]
) -> None:
    """The reference sees each call alone, and no CUDA graph. A state that is lost between calls shows here.

    A flip of routing would move a row as far as a stale state does, so all tokens go to the same experts.
    """
    plays = [replace(play, preset=replace(play.preset, tied_router_rows=play.preset.experts or 1)) for play in plays]
    yardsticks = {play: Play(memories.stocks_own_spread, play.preset, play.cache) for play in plays}
    stock, ours = player(host.stock, [*plays, *yardsticks.values()], {}), player(host.flashrt, plays, {})
    for play, yardstick in yardsticks.items():
        alone, *batched = np.split(stock[yardstick].rows, 3)
        spread = np.concatenate([distances(alone, rows) for rows in batched])
        verdict.add(name(play), within_spread(distances(stock[play].rows, ours[play].rows), spread))
        verdict.add(name(play), all_fired(ours[play], [exact, *reordered]))
    verdict.conclude()
