# What this release was qualified with. Change a line only after the checks pass on a GPU with that change.
format: ggml-flashrt/pins
version: 1

host:
  commit: f5e6915c2
  sha256: 0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f

structures:
  moeffn: 2
  router: 2
  denseffn: 2
  lmhead: 2
  qkv: 2
  qkrope: 1
  attndec: 1
  attn: 1
  oproj: 2
  matvec: 2
  matvec_id: 2
  f_denseffn: 2
  f_qkv: 2
  f_qkrope: 1
  f_oproj: 2
  f_matmul: 2
  b_moeffn: 2
  b_router: 2
  b_denseffn: 2
  b_lmhead: 2
  b_qkv: 2
  b_qkrope: 1
  b_oproj: 2
  b_matmul: 2
  b_matmul_id: 2
  b_attn: 1
  p_moeffn: 2
  p_router: 2
  p_denseffn: 2
  p_lmhead: 2
  p_qkv: 2
  p_qkrope: 1
  p_oproj: 2
  p_matmul: 2
  p_matmul_id: 2
  p_attn: 1
  x_moeffn: 2
  x_qkrope: 1
  x_attn: 1
