format: ggml-flashrt/binding
version: 1
preset: qwen35-35b-tiny

segments:
  attention input: [qkv, b_qkv, p_qkv]
  the delta net's products: [matvec, b_matmul, p_matmul]
  the delta net's norm in prefill: [x_qkrope]
  the delta net's output: [oproj, b_oproj, p_oproj]
  router: [router, b_router, p_router]
  experts: [moeffn, b_moeffn, p_moeffn]
  LM head: [lmhead, b_lmhead, p_lmhead]

stock:
  delta net:
    reason: no window takes a recurrent layer
    nodes: {FILL *: 6, CONCAT *: 3, CPY *: 6, SSM_CONV *: 3, SILU *: 6, SOFTPLUS *: 3, GATED_DELTA_NET *: 3}
  gated attention:
    reason: its heads have 256 values, and its RoPE has sections
    nodes: {ROPE *: 2, SET_ROWS *: 2, FLASH_ATTN_EXT *: 1, CONT *: 1}
  the delta net's small products:
    reason: cuBLAS is quicker with BF16 weights
    graphs: [prefill]
    at_most: {MUL_MAT *: 6}
  lookups, norms and gates:
    reason: they stand between parts that no one window spans
    at_most: {GET_ROWS *: 9, RMS_NORM *: 14, MUL *: 15, SCALE *: 6, ADD *: 4, SIGMOID *: 4}

e2e:
  protocol: llama-server
  flags: -ngl 99 -fa on -c 2048 -b 2048 -ub 512 -np 1 -t 1
