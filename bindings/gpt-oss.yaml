format: ggml-flashrt/binding
version: 1
preset: gpt-oss-20b-tiny

segments:
  attention: [attn, attndec, b_attn, p_attn]
optional: ["*"]

stock:
  experts:
    reason: they have biases and a clamped SwiGLU, and their softmax follows the top-k
    at_most: {ARGSORT *: 4, SOFT_MAX *: 4, MUL_MAT_ID *: 12, ADD_ID *: 12, SWIGLU_OAI *: 4}
  products, with their RoPE and KV store:
    reason: windows do not take every type of weight, nor every shape
    at_most: {MUL_MAT *: 21, ROPE *: 8, SET_ROWS *: 8}
  lookups, norms and sums:
    reason: they stand between parts that no one window spans
    at_most: {GET_ROWS *: 7, RMS_NORM *: 9, MUL *: 13, ADD *: 40}

e2e:
  protocol: llama-server
  flags: -ngl 99 -fa on -c 2048 -b 2048 -ub 512 -np 1 -t 1
