"""The nodes that each matcher looks for, in the order in which llama.cpp makes them. `s` is a `Sketch`."""

from kit.recipes.attending import attention
from kit.recipes.ffn import dense_ffn, moe_ffn
from kit.recipes.heads import qkv
from kit.recipes.mixers import mixer
from kit.recipes.programs import rows
from kit.recipes.projections import expert_projection, head, long_projection, projection

# With the one-token names of the windows that each must reach in all three forms.
RECIPES = {
    projection: ("matvec", "oproj"),
    long_projection: ("oproj",),
    expert_projection: ("matvec_id",),
    dense_ffn: ("denseffn",),
    head: ("lmhead",),
    qkv: ("qkv", "qkrope"),
    moe_ffn: ("moeffn", "router"),
    attention: ("attn",),
    rows: ("rows",),
    mixer: ("recurrent",),
}
