format: ggml-flashrt/binding
version: 1
preset: qwen35-35b-tiny

segments:
  delta net: [recurrent, b_recurrent, p_recurrent]
  attention input: [qkv, b_qkv, p_qkv]
  head norms, RoPE and KV store: [qkrope, b_qkrope, p_qkrope]
  attention: [attn, b_attn, p_attn]
  attention's gate, and the output rows: [rows]
  output projections: [oproj, b_oproj, p_oproj]
  other products: [matvec, b_matmul, p_matmul]
  router: [router, b_router, p_router]
  experts: [moeffn, b_moeffn, p_moeffn]
  LM head: [lmhead, b_lmhead, p_lmhead]

stock:
  embedding:
    reason: a lookup of one row for each token
    nodes: {GET_ROWS model.input_embed: 1}

e2e:
  protocol: llama-server
  flags: -ngl 99 -fa on -c 2048 -b 2048 -ub 512 -np 1 -t 1
