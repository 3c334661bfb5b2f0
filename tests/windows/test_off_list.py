"""What is left to stock for its speed: GGML_FLASHRT_OFF, and windows that stand against native FP4."""

import pytest

from ggml_flashrt.doctor.cards import find_card
from ggml_flashrt.host.rig import INVARIANT, OFF_LIST, OVER_FP4
from kit.cases import FLINT, PLAIN, PUBLISHED
from kit.judges import same_bits
from kit.matchings import full_counts, reasons
from kit.trials import Trial, prompt

RTX_5090 = find_card("RTX 5090").gpu


@pytest.mark.parametrize(("tokens", "off"), [(4, False), (5, True), (8, True), (9, False)])
def test_a_window_is_off_within_its_range_and_no_other_takes_its_nodes(match, monkeypatch, tokens, off):
    monkeypatch.setenv(OFF_LIST, "overlap,b_moeffn:5-8")
    matching = match(PLAIN["flint"], tokens, tokens)
    assert matching.counts() == full_counts(FLINT, tokens, tokens, **({"moeffn": 0, "router": 0} if off else {}))
    assert (OFF_LIST in reasons(matching, "b_moeffn")) == off


@pytest.mark.parametrize("tokens", [1, 8, 129])
@pytest.mark.parametrize("name", ["qwen35-35b", "gemma4-26b"])
def test_all_leaves_nothing_in_its_range_and_everything_outside(record, monkeypatch, name, tokens):
    with record(PUBLISHED[name], tokens) as graph:
        whole = graph.match().counts()
        for text, kept in ((f"all:{tokens}-{tokens}", {}), (f"all:{tokens}-", {}), (f"all:{tokens + 1}-", whole)):
            monkeypatch.setenv(OFF_LIST, text)
            assert graph.match().counts() == kept, text
    assert "rows" in whole


def test_each_gpu_has_its_own_entries(record, monkeypatch):
    monkeypatch.setenv(OFF_LIST, "oproj@1,lmhead:1-1@0,attn")
    with record(PLAIN["flint"], 1) as graph:
        left = [full_counts(FLINT, 1, 1).keys() - graph.match(number=gpu).counts().keys() for gpu in range(3)]
        assert left == [{"lmhead", "attn"}, {"oproj", "attn"}, {"attn"}]
        assert not any(found.joins_attention for found in graph.match().matches)


@pytest.mark.parametrize(
    "entry", ["qvk", "router", "qkv:1", "qkv:2-1", "qkv:-1", "qkv:1-x", "qkv@", "qkv@-1", "qkv@0:1-"]
)
def test_a_bad_entry_is_named_and_the_others_hold(match, monkeypatch, capfd, entry):
    monkeypatch.setenv(OFF_LIST, f"{entry},oproj")
    assert match(PLAIN["flint"], 1).counts() == full_counts(FLINT, 1, 1, oproj=0)
    assert f"'{entry}' in {OFF_LIST} is ignored" in capfd.readouterr().err


def test_a_level_that_the_user_chose_stays(record, monkeypatch):
    monkeypatch.setenv(OFF_LIST, "all")
    monkeypatch.setenv("FRT_ATTNDEC", "1")
    with record(PLAIN["flint"], 1) as graph:
        assert graph.match().counts() == {"attndec": FLINT.layers}
    monkeypatch.setenv(INVARIANT, "1")
    with record(PUBLISHED["gpt-oss-20b"], 16) as graph:
        kept = graph.match(RTX_5090).counts()
        monkeypatch.delenv(OFF_LIST)
        monkeypatch.setenv(OVER_FP4, "1")
        assert kept == graph.match(RTX_5090).counts() and "b_moeffn" in kept


@pytest.mark.parametrize(
    ("case", "card", "tokens", "lost"),
    [
        (PUBLISHED["gpt-oss-20b"], "RTX 5090", 9, {"b_moeffn", "b_router"}),
        (PUBLISHED["qwen35-27b-q8"], "DGX Spark", 128, {"b_denseffn", "b_lmhead"}),
        (PUBLISHED["gpt-oss-20b"], "RTX 5090", 8, set()),
        (PUBLISHED["gpt-oss-20b"], "RTX 4090", 9, set()),
        (PUBLISHED["qwen3-30b-q4km"], "RTX 5090", 9, set()),
        (PLAIN["flint"], "RTX 5090", 9, set()),  # whose file forbids 4-bit activations
    ],
)
def test_untimed_windows_give_way_to_native_fp4(record, monkeypatch, case, card, tokens, lost):
    with record(case, tokens, tokens) as graph:
        untimed = graph.match(find_card(card).gpu).counts()
        monkeypatch.setenv(OVER_FP4, "1")
        timed = graph.match(find_card(card).gpu).counts()
    assert untimed == {name: count for name, count in timed.items() if name not in lost}
    assert lost < set(timed)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("text", "gone"),
    [("qkv:1-1@0,moeffn", {"qkv", "moeffn"}), ("attn,recurrent,overlap:1-1", {"attn", "recurrent"}), ("qkv@1", set())],
)
def test_stock_runs_what_is_off_and_the_bits_stay(runner, verdict, text, gone):
    cases = {"flint": PLAIN["flint"], "qwen35-35b": PUBLISHED["qwen35-35b"]}
    trials = [Trial(name, case, [prompt(1)] * 6) for name, case in cases.items()]
    for trial, stock, ours in zip(trials, *runner.both(trials, trials, {OFF_LIST: text}), strict=True):
        if verdict.finished(trial.name, stock, ours):
            verdict.add(trial.name, same_bits(stock.rows, ours.rows))
            assert not set(ours.fired) & {*gone, "matvec_id"}
            assert set(ours.fired) >= {"qkv", "moeffn", "lmhead"} - gone
    verdict.conclude()
