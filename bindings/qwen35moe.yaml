format: ggml-flashrt/binding
version: 1
preset: qwen35-35b-tiny

segments:
  experts: [moeffn, b_moeffn, p_moeffn]
  LM head: [lmhead, b_lmhead, p_lmhead]
optional: ["*"]

stock:
  delta net:
    reason: no window takes a recurrent layer
    at_most: {FILL *: 6, CONCAT *: 3, CPY *: 6, SSM_CONV *: 3, SILU *: 6, SOFTPLUS *: 3, GATED_DELTA_NET *: 3}
  gated attention:
    reason: its heads have 256 values, and its RoPE has sections
    at_most: {ROPE *: 2, SET_ROWS *: 2, FLASH_ATTN_EXT *: 1, CONT *: 1}
  router:
    reason: the shared expert's gate also reads its norm
    at_most: {SOFT_MAX *: 4, ARGSORT *: 4, SUM_ROWS *: 4, CLAMP *: 4, DIV *: 4}
  products:
    reason: windows do not take every type of weight, nor every shape
    at_most: {MUL_MAT *: 27}
  lookups, norms and gates:
    reason: they stand between parts that no one window spans
    at_most: {GET_ROWS *: 13, RMS_NORM *: 19, MUL *: 24, SCALE *: 6, ADD *: 15, SIGMOID *: 8}

e2e:
  protocol: llama-server
  flags: -ngl 99 -fa on -c 2048 -b 2048 -ub 512 -np 1 -t 1
