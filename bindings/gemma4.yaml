format: ggml-flashrt/binding
version: 1
preset: gemma4-26b-tiny

segments: {}
optional: ["*"]

stock:
  attention:
    reason: its heads have 256 or 512 values
    at_most: {ROPE *: 8, SET_ROWS *: 8, FLASH_ATTN_EXT *: 4}
  router:
    reason: it has a norm of its own
    at_most: {SOFT_MAX *: 4, ARGSORT *: 4, SUM_ROWS *: 4, CLAMP *: 4, DIV *: 4}
  gate and up:
    reason: stock's fused kernel may take them first
    at_most: {MUL_MAT_ID *: 8, REPEAT *: 8, GEGLU *: 8}
  products:
    reason: windows do not take every type of weight, nor every shape
    at_most: {MUL_MAT *: 32}
  lookups, norms, sums and the soft cap:
    reason: they stand between parts that no one window spans
    at_most: {GET_ROWS *: 15, RMS_NORM *: 45, MUL *: 58, SCALE *: 6, ADD *: 40, TANH *: 1}

e2e:
  protocol: llama-server
  flags: -ngl 99 -fa on -c 2048 -b 2048 -ub 512 -np 1 -t 1
