format: ggml-flashrt/binding
version: 1
preset: nemotron-30b-tiny

segments:
  norms and their products: [qkv, b_qkv]
  KV store: [qkrope, b_qkrope]
  attention: [attn, attndec, b_attn, p_attn]
  products with a residual: [oproj, b_oproj]
  other products: [matvec, b_matmul]
  router: [router, b_router, p_router]
  experts: [moeffn, b_moeffn, p_moeffn]
  shared expert: [denseffn, b_denseffn, p_denseffn]
  LM head: [lmhead, b_lmhead, p_lmhead]

stock:
  Mamba-2:
    reason: no window takes a recurrent layer
    nodes: {FILL *: 4, CONCAT *: 2, CPY *: 4, SSM_CONV *: 2, SILU *: 2, CONT *: 4, SSM_SCAN *: 2, SWIGLU *: 2}
  dense products in prefill, with what lies around them:
    reason: cuBLAS is quicker with BF16 weights
    graphs: [prefill]
    nodes: {MUL_MAT *: 8, SET_ROWS *: 2, RMS_NORM *: 3, MUL *: 3, ADD *: 2}
  lookups, norms and sums:
    reason: they stand between parts that no one window spans
    at_most: {GET_ROWS *: 7, RMS_NORM *: 2, MUL *: 4, ADD *: 8}

e2e:
  protocol: llama-server
  flags: -ngl 99 -fa on -c 2048 -b 2048 -ub 512 -np 1 -t 1
