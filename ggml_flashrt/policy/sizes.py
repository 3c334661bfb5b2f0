"""The sizes of a Pi0.5 model, and the weights that follow from them."""

from dataclasses import dataclass

Shapes = dict[str, tuple[int, ...]]  # in PyTorch's order: rows, then columns

EMBEDDINGS = "prefix.embed_tokens.weight"
PATCHES = "vision.embeddings.patch_embedding"
POSITIONS = "vision.embeddings.position_embedding.weight"
TOWERS = ("vision", "prefix", "expert")


@dataclass(frozen=True)
class Tower:
    layers: int
    width: int
    ffn: int
    heads: int


@dataclass(frozen=True)
class Sizes:
    """The defaults are those of the published model."""

    vision: Tower = Tower(27, 1152, 4304, 16)
    prefix: Tower = Tower(18, 2048, 16384, 8)
    expert: Tower = Tower(18, 1024, 4096, 8)
    head_size: int = 256  # of both Gemma towers, which have one KV head
    side: int = 224
    patch: int = 14
    vocabulary: int = 257152
    chunk: int = 50
    steps: int = 10
    action_width: int = 32
    min_period: float = 0.004
    max_period: float = 4.0

    @property
    def tokens_per_view(self) -> int:
        return (self.side // self.patch) ** 2


def weight_shapes(sizes: Sizes) -> Shapes:
    """Every weight, named as in a checkpoint but for the start of the name."""
    width = sizes.expert.width
    return (
        _vision(sizes)
        | _biased("projector.linear", sizes.prefix.width, sizes.vision.width)
        | {EMBEDDINGS: (sizes.vocabulary, sizes.prefix.width)}
        | _gemma("prefix", sizes.prefix, sizes.head_size)
        | _gemma("expert", sizes.expert, sizes.head_size)
        | _biased("action_in_proj", width, sizes.action_width)
        | _biased("action_out_proj", sizes.action_width, width)
        | _biased("time_mlp_in", width, width)
        | _biased("time_mlp_out", width, width)
    )


def _biased(name: str, *shape: int) -> Shapes:
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _vision(sizes: Sizes) -> Shapes:
    width, ffn = sizes.vision.width, sizes.vision.ffn
    shapes = _biased(PATCHES, width, 3, sizes.patch, sizes.patch) | {POSITIONS: (sizes.tokens_per_view, width)}
    parts: Shapes = {f"self_attn.{part}_proj": (width, width) for part in ("q", "k", "v", "out")}
    parts |= {"layer_norm1": (width,), "layer_norm2": (width,), "mlp.fc1": (ffn, width), "mlp.fc2": (width, ffn)}
    for layer in range(sizes.vision.layers):
        for part, shape in parts.items():
            shapes |= _biased(f"vision.encoder.layers.{layer}.{part}", *shape)
    return shapes | _biased("vision.post_layernorm", width)


def _gemma(stage: str, tower: Tower, head: int) -> Shapes:
    width = tower.width

    def norm(name: str) -> Shapes:
        return _biased(f"{name}.dense", 3 * width, width) if stage == "expert" else {f"{name}.weight": (width,)}

    products = {
        "self_attn.q": (tower.heads * head, width),
        "self_attn.k": (head, width),
        "self_attn.v": (head, width),
        "self_attn.o": (width, tower.heads * head),
        "mlp.gate": (tower.ffn, width),
        "mlp.up": (tower.ffn, width),
        "mlp.down": (width, tower.ffn),
    }
    shapes: Shapes = {}
    for layer in (f"{stage}.layers.{index}" for index in range(tower.layers)):
        shapes |= norm(f"{layer}.input_layernorm") | norm(f"{layer}.post_attention_layernorm")
        shapes |= {f"{layer}.{part}_proj.weight": shape for part, shape in products.items()}
    return shapes | norm(f"{stage}.norm")
