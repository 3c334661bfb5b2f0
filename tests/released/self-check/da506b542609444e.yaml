format: ggml-flashrt/self-check
version: 1
key:
  gpus: [NVIDIA H100 80GB HBM3]
  driver: 580.178.04
  host: f5e6915c2
  overlay_sha256: 8bc9a4ca6593e7c8525fc65af3969a0fa32a5f18f0cf4b202f923f121b691826
  files: '0000000000000000000000000000000000000000000000000000000000000000'
  switches: [GGML_FLASHRT_NO_X_ATTN=1]
passed: [moeffn, router, denseffn, lmhead, qkv, qkrope, attn, oproj, matvec, matvec_id, b_moeffn, b_router, b_denseffn, b_lmhead, b_qkrope, b_oproj, b_matmul, b_matmul_id, b_attn, p_moeffn, p_router, p_denseffn,
  p_lmhead, p_qkv, p_qkrope, p_oproj, p_matmul, p_matmul_id, p_attn]
failed: {b_qkv: had 1 of 9 bad values}
not_checked: [attndec, f_denseffn, f_qkv, f_qkrope, f_oproj, f_matmul, x_moeffn, x_qkrope, x_attn]
