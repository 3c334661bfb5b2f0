"""The types of a KV cache, as llama.cpp's -ctk and -ctv name them."""

from dataclasses import dataclass

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1")


@dataclass(frozen=True)
class KvCache:
    k: str = "f16"
    v: str = "f16"

    def __str__(self) -> str:
        return self.k if self.k == self.v else f"{self.k} and {self.v}"

    @property
    def flags(self) -> tuple[str, ...]:
        """For the host's programs."""
        return () if self == F16_CACHE else ("-ctk", self.k, "-ctv", self.v)

    @property
    def settings(self) -> dict[str, int]:
        """Fields of `llama_context_params`."""
        return {"type_k": _type(self.k).value, "type_v": _type(self.v).value}

    def cell_bytes(self, k_values: int, v_values: int) -> float:
        (k_block, k_bytes), (v_block, v_bytes) = GGML_QUANT_SIZES[_type(self.k)], GGML_QUANT_SIZES[_type(self.v)]
        return k_values * k_bytes / k_block + v_values * v_bytes / v_block


F16_CACHE = KvCache()


def _type(name: str) -> GGMLQuantizationType:
    return GGMLQuantizationType[name.upper()]
