format: ggml-flashrt/binding
version: 1
preset: nemotron-30b-tiny

segments:
  attention: [attn, attndec, b_attn, p_attn]
  LM head: [lmhead, b_lmhead, p_lmhead]
optional: ["*"]

stock:
  Mamba-2:
    reason: no window takes a recurrent layer
    at_most: {FILL *: 4, CONCAT *: 2, CPY *: 4, SSM_CONV *: 2, SILU *: 2, CONT *: 4, SSM_SCAN *: 2, SWIGLU *: 2}
  router and activation:
    reason: the experts have no gate, which moeffn needs
    at_most: {SIGMOID *: 1, ARGSORT *: 1, SUM_ROWS *: 1, CLAMP *: 1, DIV *: 1, SCALE *: 1, RELU *: 2, SQR *: 2}
  products:
    reason: windows do not take every type of weight, nor every shape
    at_most: {MUL_MAT *: 9, SET_ROWS *: 2}
  lookups, norms and sums:
    reason: they stand between parts that no one window spans
    at_most: {GET_ROWS *: 8, RMS_NORM *: 6, MUL *: 9, ADD *: 16}

e2e:
  protocol: llama-server
  flags: -ngl 99 -fa on -c 2048 -b 2048 -ub 512 -np 1 -t 1
