"""The matchers on made-up GPUs."""

from dataclasses import replace

import pytest

from ggml_flashrt.host.graph import H100, Gpu
from ggml_flashrt.host.rig import MMA_PREFILL, OVER_FP4
from ggml_flashrt.models.presets import PRESETS
from ggml_flashrt.models.published import ALL_PRESETS, PUBLISHED
from kit.cases import PLAIN, Case
from kit.matchings import form, full_counts, products_left, reasons, wide_counts

OTHERS = {"sm_80": Gpu(80, 108, 163 << 10), "sm_120": Gpu(120, 170, 99 << 10)}


def types_taken(matching):
    """Dense BF16 products go to cuBLAS from within their windows, on any GPU."""
    return {matching.nodes[index].weight_type for found in matching.matches for index in found.span} - {""}


@pytest.mark.parametrize("gpu", OTHERS.values(), ids=OTHERS)
@pytest.mark.parametrize("family", PLAIN)
def test_other_gpus_get_all_but_prefill(match, family, gpu):
    case = PLAIN[family]
    for tokens in (1, 2, 128):
        assert match(case, tokens, tokens, gpu).counts() == full_counts(case.preset, tokens, tokens)
    prefill = match(case, 129, gpu=gpu)
    assert {"x_attn", "rows"} <= set(prefill.counts()) and types_taken(prefill) <= {"bf16"}
    assert "needs Hopper" in reasons(prefill, "p_matmul")
    assert "needs Hopper" in reasons(prefill, "p_attn")


@pytest.mark.parametrize("family", PLAIN)
def test_full_size_rows_fit_every_gpu(record, family):
    full = PRESETS[family]
    case = Case(
        replace(full, layers=2, dense_layers=min(full.dense_layers, 1), vocab=2048, experts=min(full.experts, 8))
    )
    for tokens in (1, 8, 128):
        with record(case, tokens, tokens) as graph:
            for name, gpu in {"sm_90": H100, **OTHERS}.items():
                assert graph.match(gpu).counts() == full_counts(case.preset, tokens, tokens), (name, tokens)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_files_keep_their_decode_windows_on_every_gpu(record, name):
    full = PUBLISHED[name]
    cut = replace(full, layers=len(set(full.pattern)), vocab=2048, experts=min(full.experts, 8))
    for tokens in (1, 8):
        with record(Case(cut), tokens, tokens) as graph:
            whole = graph.match(H100)
            assert whole.matches
            for arch, gpu in OTHERS.items():
                kept = [match.window for match in whole.matches]
                assert [match.window for match in graph.match(gpu).matches] == kept, (arch, tokens)


@pytest.mark.parametrize("name", PUBLISHED)
def test_on_request_other_gpus_get_hoppers_prefill_products(record, monkeypatch, name):
    def products(matching):
        return {index for found in matching.matches for index in found.span if matching.nodes[index].weight_bytes}

    monkeypatch.setenv(OVER_FP4, "1")
    with record(Case(ALL_PRESETS[f"{name}-tiny"]), 512) as graph:
        on_hopper, by_default = products(graph.match(H100)), types_taken(graph.match(OTHERS["sm_120"]))
        monkeypatch.setenv(MMA_PREFILL, "1")
        assert all(products(graph.match(gpu)) >= on_hopper for gpu in OTHERS.values())
    assert on_hopper and by_default <= {"bf16"}


@pytest.mark.parametrize("tokens", [1, 8])
@pytest.mark.parametrize("family", PLAIN)
def test_with_tiny_shared_memory_every_product_is_left_to_stock(match, family, tokens):
    matching = match(PLAIN[family], tokens, gpu=Gpu(90, 132, 512))
    assert set(wide_counts(matching)) <= {"x_qkrope"}
    assert "shared memory" in reasons(matching, form("matvec", tokens))


@pytest.mark.parametrize("family", PLAIN)
def test_more_shared_memory_never_leaves_more_to_stock(record, family):
    with record(PLAIN[family], 1) as graph:
        left = [len(products_left(graph.match(Gpu(90, 132, kib << 10)))) for kib in (1, 2, 4, 6, 8, 12, 16, 32, 48, 99)]
    assert left == sorted(left, reverse=True)
    assert left[0] > left[-1] == 0
