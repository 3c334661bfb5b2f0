format: ggml-flashrt/binding
version: 1
preset: gemma4-26b-tiny

segments:
  attention input: [qkv, b_qkv, p_qkv]
  head norms and RoPE: [qkrope, b_qkrope, p_qkrope]
  attention: [attn, b_attn, p_attn]
  norms after branches, sums and the soft cap: [rows]
  other products: [matvec, b_matmul, p_matmul]
  router: [router, b_router, p_router]
  experts: [moeffn, b_moeffn, p_moeffn]
  dense FFN: [denseffn, b_denseffn, p_denseffn]
  LM head: [lmhead, b_lmhead, p_lmhead]

stock:
  embedding:
    reason: a lookup of one row for each token
    nodes: {GET_ROWS node_*: 1}
  full attention in prefill:
    reason: its heads have more than 256 values
    graphs: [prefill]
    nodes: {FLASH_ATTN_EXT *: 1}

e2e:
  protocol: llama-server
  flags: -ngl 99 -fa on -c 2048 -b 2048 -ub 512 -np 1 -t 1
