# What this release was qualified with. Change a line only after the checks pass on a GPU with that change.
format: ggml-flashrt/pins
version: 1

host:
  commit: f5e6915c2
  sha256: 0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f

structures:
  recurrent: 1
  moeffn: 3
  router: 2
  denseffn: 3
  lmhead: 3
  qkv: 3
  qkrope: 2
  attndec: 1
  attn: 3
  oproj: 3
  matvec: 3
  matvec_id: 2
  f_denseffn: 3
  f_qkv: 3
  f_qkrope: 2
  f_oproj: 3
  f_matmul: 3
  b_recurrent: 1
  b_moeffn: 3
  b_router: 2
  b_denseffn: 3
  b_lmhead: 3
  b_qkv: 3
  b_qkrope: 2
  b_oproj: 3
  b_matmul: 3
  b_matmul_id: 2
  b_attn: 3
  p_recurrent: 1
  p_moeffn: 3
  p_router: 2
  p_denseffn: 3
  p_lmhead: 3
  p_qkv: 3
  p_qkrope: 2
  p_oproj: 3
  p_matmul: 3
  p_matmul_id: 2
  p_attn: 3
  x_moeffn: 3
  x_qkrope: 2
  x_attn: 3
  rows: 1
