format: ggml-flashrt/policy-binding
version: 1
preset: pi05-tiny

# Change a pin only after `policy compare` and the e2e gate pass on a GPU with that change.
pins:
  interface: 2
  file_format: 1
  graphs: {BF16: 54f0690cc74d941e, NVFP4: 506e9d20e9ac1889}

segments:
  prefix attention input: [p_qkv]
  prefix RoPE and KV store: [p_qkrope]
  prefix attention output: [p_oproj]
  prefix FFN: [p_denseffn]
  expert attention products: [b_matmul]
  expert attention: [b_attn]
  adaRMS, biases, residuals and the Euler step: [rows]
  expert FFN: [b_denseffn]

stock:
  vision:
    reason: cuBLAS is quicker with its 16-bit weights, and no window has LayerNorm or heads of 72
    nodes:
      "* vision.patches": 2
      NORM vision.norm: 5
      MUL_MAT vision.qkv: 6
      "* vision.attention": 6
      MUL_MAT vision.out: 2
      "* vision.ffn": 6
      MUL_MAT vision.projector: 1
  embeddings and masks:
    reason: a lookup, a small F32 product for each step, and one repeated row for each mask
    nodes: {"* prefix.embedding": 2, MUL_MAT expert.embedding: 10, REPEAT *.mask: 2}
  prefix attention:
    reason: no window takes heads of 256 for many tokens
    nodes: {FLASH_ATTN_EXT prefix.attention: 1}
  expert RoPE and KV store:
    reason: they are a stage of the window that starts at a norm, and that does not take adaRMS
    nodes: {ROPE expert.qkv: 40, SET_ROWS expert.qkv: 40}
  Euler step:
    reason: a small F32 product
    nodes: {MUL_MAT expert.euler: 10}
  16-bit prefix:
    reason: cuBLAS is quicker with BF16 weights and many tokens
    graphs: [BF16]
    nodes: {"* prefix.qkv": 12, MUL_MAT prefix.out: 1, "* prefix.ffn": 4}
