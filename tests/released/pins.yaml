# What this release was qualified with. Change a line only after the checks pass on a GPU with that change.
format: ggml-flashrt/pins
version: 1

host:
  commit: f5e6915c2
  sha256: 0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f

structures:
  moeffn: 1
  router: 1
  denseffn: 1
  lmhead: 1
  qkv: 1
  qkrope: 1
  attndec: 1
  attn: 1
  oproj: 1
  matvec: 1
  matvec_id: 1
  f_denseffn: 1
  f_qkv: 1
  f_qkrope: 1
  f_oproj: 1
  f_matmul: 1
  b_moeffn: 1
  b_router: 1
  b_denseffn: 1
  b_lmhead: 1
  b_qkv: 1
  b_qkrope: 1
  b_oproj: 1
  b_matmul: 1
  b_matmul_id: 1
  b_attn: 1
  p_moeffn: 1
  p_router: 1
  p_denseffn: 1
  p_lmhead: 1
  p_qkv: 1
  p_qkrope: 1
  p_oproj: 1
  p_matmul: 1
  p_matmul_id: 1
  p_attn: 1
  x_moeffn: 1
  x_qkrope: 1
  x_attn: 1
