format: ggml-flashrt/binding
version: 1
preset: gemma4-26b-tiny

segments:
  attention input: [qkv, b_qkv]
  head norms and RoPE: [qkrope, b_qkrope, x_qkrope]
  attention: [attn, b_attn]
  norms after branches, sums and the soft cap: [rows]
  other products: [matvec, b_matmul]
  router: [router, b_router, p_router]
  experts: [moeffn, b_moeffn, p_moeffn]
  dense FFN: [denseffn, b_denseffn]
  LM head: [lmhead, b_lmhead]

stock:
  embedding:
    reason: a lookup of one row for each token
    nodes: {GET_ROWS node_*: 1}
  attention in prefill:
    reason: its heads have more than 128 values
    graphs: [prefill]
    nodes: {FLASH_ATTN_EXT *: 4}
  dense products in prefill, with their activation and the KV store:
    reason: cuBLAS is quicker with BF16 weights
    graphs: [prefill]
    nodes: {MUL_MAT *: 28, GEGLU *: 4, SET_ROWS *: 8}

e2e:
  protocol: llama-server
  flags: -ngl 99 -fa on -c 2048 -b 2048 -ub 512 -np 1 -t 1
