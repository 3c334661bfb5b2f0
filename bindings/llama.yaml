format: ggml-flashrt/binding
version: 1
preset: llama-tiny

segments:
  attention input: [qkv, b_qkv, p_qkv]
  RoPE and KV store: [qkrope, b_qkrope, p_qkrope]
  attention: [attn, attndec, b_attn, p_attn]
  attention output: [oproj, b_oproj, p_oproj]
  attention output of the last layer: [matvec, b_matmul, p_matmul]
  dense FFN: [denseffn, b_denseffn, p_denseffn]
  LM head: [lmhead, b_lmhead, p_lmhead]
  output rows and their residual: [rows]

stock:
  embedding:
    reason: a lookup of one row for each token
    nodes: {GET_ROWS embd: 1}

e2e:
  protocol: llama-server
  flags: -ngl 99 -fa on -c 2048 -b 2048 -ub 512 -np 1 -t 1
