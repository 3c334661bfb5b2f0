format: ggml-flashrt/binding
version: 1
preset: gemma4-26b-tiny

segments:
  attention input: [qkv, b_qkv]
  head norms and RoPE: [qkrope, b_qkrope, x_qkrope]
  other products: [matvec, b_matmul]
  router: [router, b_router, p_router]
  experts: [moeffn, b_moeffn, p_moeffn]
  dense FFN: [denseffn, b_denseffn]
  LM head: [lmhead, b_lmhead]

stock:
  attention:
    reason: its heads have 256 or 512 values
    nodes: {ROPE *: 2, SET_ROWS *: 8, FLASH_ATTN_EXT *: 4}
  lookups, norms, sums and the soft cap:
    reason: they stand between parts that no one window spans
    nodes: {GET_ROWS *: 3, RMS_NORM *: 22, MUL *: 23, SCALE *: 2, ADD *: 12, TANH *: 1}
  dense products in prefill, with their norms:
    reason: cuBLAS is quicker with BF16 weights
    graphs: [prefill]
    nodes: {MUL_MAT *: 28, GEGLU *: 4, RMS_NORM *: 9, MUL *: 9}

e2e:
  protocol: llama-server
  flags: -ngl 99 -fa on -c 2048 -b 2048 -ub 512 -np 1 -t 1
