format: ggml-flashrt/policy-binding
version: 1
preset: pi05-tiny

# Change a pin only after `policy compare` and the e2e gate pass on a GPU with that change.
pins:
  interface: 2
  file_format: 1
  graphs: {BF16: b0ad58026bdcc9b5, NVFP4: c5de6cc4f6c9586b}

segments:
  norms of vision and the prefix, with their products: [p_qkv]
  prefix RoPE and KV store: [p_qkrope]
  attention of vision and the prefix: [p_attn]
  their attention output: [p_oproj]
  their FFNs: [p_denseffn]
  adaRMS and the expert's attention input: [b_qkv]
  expert RoPE and KV store: [b_qkrope]
  expert attention: [b_attn]
  expert attention output: [b_matmul]
  adaRMS and the expert's FFN: [b_denseffn]
  gated residuals and the Euler step: [rows]

stock:
  vision:
    reason: the patches' F32 product and their positions, and K and V to F16
    nodes: {"* vision.patches": 2, CPY vision.attention: 4}
  embeddings and masks:
    reason: a lookup, a small F32 product for each step, and one repeated row for each mask
    nodes: {"* prefix.embedding": 2, MUL_MAT expert.embedding: 10, REPEAT *.mask: 2}
  Euler step:
    reason: a small F32 product
    nodes: {MUL_MAT expert.euler: 10}
