format: ggml-flashrt/binding
version: 1
preset: nemotron-30b-tiny

segments:
  norms and their products: [qkv, b_qkv, p_qkv]
  KV store: [qkrope, b_qkrope, p_qkrope]
  attention: [attn, attndec, b_attn, p_attn]
  products with a residual: [oproj, b_oproj, p_oproj]
  other products: [matvec, b_matmul, p_matmul]
  router: [router, b_router, p_router]
  routed and shared experts: [moeffn, b_moeffn, p_moeffn]
  Mamba-2: [recurrent, b_recurrent, p_recurrent]
  other norms and sums: [rows]
  LM head: [lmhead, b_lmhead, p_lmhead]

stock:
  embedding:
    reason: a lookup of one row for each token
    nodes: {GET_ROWS embd: 1}
  the first layer's new history:
    reason: the host clears it before the embedding, apart from its layer
    nodes: {FILL cache_r_l0 *: 1}

e2e:
  protocol: llama-server
  flags: -ngl 99 -fa on -c 2048 -b 2048 -ub 512 -np 1 -t 1
