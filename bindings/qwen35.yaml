format: ggml-flashrt/binding
version: 1
preset: qwen35-27b-tiny

segments:
  dense FFN: [denseffn, b_denseffn, p_denseffn]
optional: ["*"]

stock:
  delta net:
    reason: no window takes a recurrent layer
    at_most: {FILL *: 6, CONCAT *: 3, CPY *: 6, SSM_CONV *: 3, SILU *: 6, SOFTPLUS *: 3, GATED_DELTA_NET *: 3}
  gated attention:
    reason: its heads have 256 values, and its RoPE has sections
    at_most: {ROPE *: 2, SET_ROWS *: 2, FLASH_ATTN_EXT *: 1, CONT *: 1}
  products:
    reason: windows do not take every type of weight, nor every shape
    at_most: {MUL_MAT *: 7}
  lookups, norms and gates:
    reason: they stand between parts that no one window spans
    at_most: {GET_ROWS *: 9, RMS_NORM *: 15, MUL *: 16, SCALE *: 6, ADD *: 4, SIGMOID *: 4}

e2e:
  protocol: llama-server
  flags: -ngl 99 -fa on -c 2048 -b 2048 -ub 512 -np 1 -t 1
