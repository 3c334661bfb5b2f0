format: ggml-flashrt/binding
version: 1
preset: qwen35-27b-tiny

segments:
  delta net: [recurrent, b_recurrent]
  attention input: [qkv, b_qkv, p_qkv]
  head norms, RoPE and KV store: [qkrope, b_qkrope, p_qkrope, x_qkrope]
  attention: [attn, b_attn, p_attn]
  attention's gate, and the output rows: [rows]
  output projections: [oproj, b_oproj, p_oproj]
  other products: [matvec, b_matmul, p_matmul]
  dense FFN: [denseffn, b_denseffn, p_denseffn]
  LM head: [lmhead, b_lmhead, p_lmhead]

stock:
  embedding:
    reason: a lookup of one row for each token
    nodes: {GET_ROWS model.input_embed: 1}
  delta net in prefill:
    reason: the tiny preset's six rates are too few rows for the prefill matmul
    graphs: [prefill]
    nodes: {FILL *: 6, CONCAT *: 3, CPY *: 6, SSM_CONV *: 3, MUL_MAT *: 6, ADD *: 3, SOFTPLUS *: 3, MUL *: 3,
            SIGMOID *: 3, GATED_DELTA_NET *: 3}

e2e:
  protocol: llama-server
  flags: -ngl 99 -fa on -c 2048 -b 2048 -ub 512 -np 1 -t 1
