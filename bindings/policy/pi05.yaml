format: ggml-flashrt/policy-binding
version: 1
preset: pi05-tiny

# Change a pin only after `policy compare` and the e2e gate pass on a GPU with that change.
pins:
  interface: 1
  file_format: 1
  graphs: {BF16: 54f0690cc74d941e, NVFP4: 506e9d20e9ac1889}

segments:
  prefix attention input: [p_qkv]
  prefix RoPE and KV store: [p_qkrope]
  prefix attention output: [p_oproj]
  prefix FFN: [p_denseffn]
  expert attention products: [b_matmul]
  expert FFN: [b_denseffn]

stock:
  vision:
    reason: cuBLAS is quicker with its 16-bit weights, and no window has LayerNorm or heads of 72
    nodes:
      "* vision.patches": 3
      "* vision.norm": 15
      "* vision.qkv": 12
      "* vision.attention": 6
      "* vision.out": 6
      "* vision.ffn": 12
      "* vision.projector": 2
  embeddings and masks:
    reason: a lookup, a small F32 product for each step, and one repeated row for each mask
    nodes: {"* prefix.embedding": 3, "* expert.embedding": 20, REPEAT *.mask: 2}
  attention:
    reason: no window takes heads of 256
    nodes: {FLASH_ATTN_EXT prefix.attention: 1, FLASH_ATTN_EXT expert.attention: 20}
  adaRMS:
    reason: no window shifts a norm or gates a residual
    nodes: {"* expert.norm": 150, MUL expert.out: 20, ADD expert.out: 20, MUL expert.ffn: 20, ADD expert.ffn: 20}
  expert RoPE and KV store:
    reason: they are a stage of the window that starts at a norm, and that does not take adaRMS
    nodes: {ROPE expert.qkv: 40, SET_ROWS expert.qkv: 40}
  Euler step:
    reason: a small F32 product and its sum
    nodes: {"* expert.euler": 40}
  16-bit prefix:
    reason: cuBLAS is quicker with BF16 weights and many tokens
    graphs: [BF16]
    nodes: {"* prefix.norm": 6, "* prefix.qkv": 12, "* prefix.out": 2, "* prefix.ffn": 5}
