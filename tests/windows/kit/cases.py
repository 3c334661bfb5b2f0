"""Models, and ways to run them."""

from dataclasses import dataclass, field, replace

from gguf import GGMLQuantizationType

from ggml_flashrt.models.presets import PRESETS, Preset
from ggml_flashrt.models.published import ALL_PRESETS

TINY = {name.removesuffix("-tiny"): preset for name, preset in PRESETS.items() if name.endswith("-tiny")}
F16, BF16, Q8_0, Q4_0 = (int(GGMLQuantizationType[name]) for name in ("F16", "BF16", "Q8_0", "Q4_0"))
FLASH_ATTENTION_OFF = 0  # llama_flash_attn_type
YARN = 2  # llama_rope_scaling_type
PRODUCTS = 0  # for `Case.watch`
WIDE_WINDOWS = ("qkv", "oproj", "moeffn", "denseffn", "lmhead", "attn")
# With values in the thousands, F32's own rounding is above the reference's absolute floor of 1e-4.
LARGE_VALUES = 2e-6


@dataclass(frozen=True)
class Case:
    preset: Preset
    context: dict = field(default_factory=dict)  # fields of llama_context_params
    switches: dict = field(default_factory=dict)  # only those that each backend context reads anew
    gpu_layers: int = -1
    on_cpu: str = ""  # a pattern of tensor names
    first_position: int = 0
    watch: int | None = None  # an evaluation callback reads every n-th node, or PRODUCTS
    excused: tuple[str, ...] = ()  # windows that need not fire, though the model's tensors call for them
    windows: tuple[str, ...] = ()  # that must fire in every form, where the tensors' names do not tell
    also: tuple[str, ...] = ()  # further windows that must fire at one token
    worst: float = 0  # a sum passes if its largest error, relative to its row, is within this


def tiny(family, **changes):
    return replace(TINY[family], **changes)


def switched_off(window):
    return {f"GGML_FLASHRT_NO_{prefix}{window.upper()}": "1" for prefix in ("", "B_", "P_")}


FLINT, LLAMA = TINY["flint"], TINY["llama"]
PLAIN = {family: Case(preset) for family, preset in TINY.items()}

TENSORS = {
    "flint-biases": Case(tiny("flint", biases=True)),
    "llama-biases": Case(tiny("llama", biases=True)),
    "flint-no-scales": Case(tiny("flint", scales=False)),
    "qwen3moe-no-scales": Case(tiny("qwen3moe", scales=False)),
    "llama-biases-no-scales": Case(tiny("llama", biases=True, scales=False)),
    "tied-head": Case(tiny("llama", tied_head=True), excused=("p_lmhead",)),
    "q8_0-head": Case(tiny("flint", head_type="Q8_0")),
    "router-bias": Case(tiny("flint", router_bias=True)),
}

SHAPES = {
    "llama-576": Case(tiny("llama", width=576, heads=9, kv_heads=3, head_width=64, ffn_width=1536)),
    "flint-576": Case(tiny("flint", width=576, expert_width=192, shared_width=576)),
    "flint-2880": Case(tiny("flint", width=2880, layers=3, dense_layers=1, ffn_width=320, experts=8)),
    "llama-ffn-2880": Case(tiny("llama", layers=2, ffn_width=2880)),
    "odd-vocabulary": Case(tiny("flint", vocab=2051), excused=("p_lmhead",)),
    "40-experts": Case(tiny("qwen3moe", experts=40), excused=("router",)),
}

HEADS = {
    "flint": Case(tiny("flint", heads=32, kv_heads=4, head_width=128)),
    "groups-of-3": Case(tiny("llama", layers=2, heads=9, kv_heads=3, head_width=64)),
    "groups-of-12": Case(tiny("qwen3moe", layers=2, heads=24, kv_heads=2, head_width=64)),
    "groups-of-2": Case(tiny("flint", heads=4, kv_heads=2, head_width=64)),
    "ungrouped": Case(tiny("llama", layers=2, heads=4, kv_heads=4, head_width=128)),
}

# At one token, stock has a vector kernel for each type, and reads a mixed cache as F16.
_WIDE = {"layers": 2, "pattern": "RA"}
WIDE_HEADS = {
    "gated-256": Case(replace(ALL_PRESETS["qwen35-27b-tiny"], **_WIDE), windows=("qkv", "qkrope")),
    "256-and-512": Case(replace(ALL_PRESETS["gemma4-31b-tiny"], layers=2, pattern="SA"), windows=("qkv", "qkrope")),
}
CACHE_TYPES = {"bf16": (BF16, BF16), "q8_0": (Q8_0, Q8_0), "q4_0": (Q4_0, Q4_0), "mixed": (Q8_0, Q4_0)}


def with_cache(case, k, v, **context):
    return replace(case, context={"type_k": k, "type_v": v, **context})


# Enough tiles that stock sums each row whole, which x_moeffn needs.
_MANY = {"experts": 256, "expert_width": 512}
MANY_EXPERTS = {
    "flint": Case(tiny("flint", layers=3, dense_layers=1, **_MANY)),
    "qwen3moe": Case(tiny("qwen3moe", layers=2, **_MANY)),
    "odd-widths-no-scales": Case(tiny("flint", layers=3, width=576, experts=256, expert_width=576, scales=False)),
    "activations-above-65504": Case(tiny("flint", layers=3, expert_gain=256.0, **_MANY)),
    "all-tokens-on-the-same-experts": Case(tiny("flint", layers=3, tied_router_rows=256, **_MANY)),
}

CACHES = {
    "q8_0-kv": Case(FLINT, {"type_k": Q8_0, "type_v": Q8_0}, excused=("p_attn",), also=("attn",)),
    "no-flash-attention": Case(FLINT, {"flash_attn_type": FLASH_ATTENTION_OFF}, excused=("b_attn", "p_attn")),
    "unified-kv": Case(FLINT, {"kv_unified": True}),
}

_YARN = {"rope_scaling_type": YARN, "rope_freq_scale": 0.25, "yarn_orig_ctx": 2048}
VALUES = {
    # The largest activation of a row is about four times the square of the gain.
    "activations-above-1024": Case(tiny("flint", expert_gain=32.0), worst=LARGE_VALUES),
    "activations-above-65504": Case(tiny("flint", expert_gain=256.0), worst=LARGE_VALUES),
    "qwen3moe-activations-above-1024": Case(tiny("qwen3moe", expert_gain=32.0), worst=LARGE_VALUES),
    "tied-sigmoid-scores": Case(tiny("flint", tied_router_rows=4)),
    "tied-softmax-scores": Case(tiny("qwen3moe", tied_router_rows=3)),
    "all-tokens-on-the-same-experts": Case(tiny("flint", tied_router_rows=32)),
    "flint-yarn": Case(FLINT, _YARN, first_position=5000),
    "llama-yarn": Case(LLAMA, _YARN, first_position=5000),
}


def _all_forms(*windows):
    return tuple(prefix + window for window in windows for prefix in ("", "b_", "p_"))


PLACEMENTS = {
    "partial-offload": Case(FLINT, gpu_layers=FLINT.layers),  # the head counts as a layer
    "experts-on-cpu": Case(FLINT, on_cpu="_exps", excused=_all_forms("moeffn")),
    "up-and-down-on-cpu": Case(FLINT, on_cpu=r"ffn_(up|down)", excused=_all_forms("moeffn", "denseffn")),
    "callback-on-products": Case(
        FLINT,
        watch=PRODUCTS,
        excused=_all_forms(*WIDE_WINDOWS),
        also=("matvec", "matvec_id"),
        worst=LARGE_VALUES,
    ),
    "callback-on-any-node": Case(FLINT, watch=29, excused=_all_forms("moeffn", "denseffn", "lmhead")),
}

STAGES = {
    f"{family}-no-{window}": Case(
        TINY[family],
        switches=switched_off(window),
        excused=_all_forms(window),
        also=("matvec_id",) if window == "moeffn" else (),
    )
    for family in ("flint", "qwen3moe")
    for window in ("router", "qkrope", "moeffn")
}

GROUPS = {"tensors": TENSORS, "shapes": SHAPES | CACHES, "values": VALUES, "placements": PLACEMENTS | STAGES}


def _published(name, windows, excused=""):
    preset = ALL_PRESETS[f"{name}-tiny"]
    return name, Case(preset, windows=tuple(windows.split()), excused=tuple(excused.split()), also=("attn",))


# The tiny 27B has six rates, which are too few rows for the prefill matmul unless they are floats.
_ROUTED = "qkv oproj moeffn router lmhead"
_DENSE_HYBRID = "qkv qkrope recurrent oproj denseffn lmhead"
PUBLISHED = dict(
    [
        *(_published(f"qwen35-27b{mix}", _DENSE_HYBRID, "p_recurrent") for mix in ("", "-q8", "-q4km")),
        _published("qwen35-27b-fp8", _DENSE_HYBRID),
        *(_published(f"qwen35-35b{mix}", f"{_ROUTED} qkrope recurrent") for mix in ("", "-fp8", "-q4km")),
        _published("gemma4-26b", "qkv qkrope moeffn router denseffn"),
        _published("gemma4-31b", "qkv qkrope denseffn"),
        _published("nemotron-30b", f"{_ROUTED} recurrent"),
        _published("qwen3-30b", f"{_ROUTED} qkrope"),
        *(_published(name, f"{_ROUTED} qkrope") for name in ("gpt-oss-20b", "qwen3-30b-q8", "qwen3-30b-q4km")),
    ]
)
# Architectures that no matcher was written for.
_K_QUANTS = ALL_PRESETS["qwen3-30b-q4km-tiny"]
_GLM = {"heads": 12, "qk_norm": False, "biases": True, "router_bias": True, "dense_layers": 1, "shared_width": 256}
PUBLISHED |= {
    name: Case(preset, windows=tuple(f"qkv qkrope oproj denseffn lmhead {more}".split()), also=("attn",))
    for name, preset, more in [
        ("mistral", replace(LLAMA, family="mistral3", mix=_K_QUANTS.mix), ""),
        ("glm", replace(_K_QUANTS, family="glm4moe", **_GLM), "moeffn router"),
    ]
}
# Between them: both mixers, each head operation, and long row programs.
WHOLE_LAYERS = {
    "delta-net": with_cache(PUBLISHED["qwen35-35b"], Q8_0, Q4_0, n_rs_seq=3),
    "mamba": PUBLISHED["nemotron-30b"],
    "gemma": PUBLISHED["gemma4-31b"],
}
