// Stands in for cuBLAS: one column-major BF16 product on host memory. PLANT_FAULT=gemm halves it.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { AS_IS = 0, TRANSPOSED = 1, NOT_SUPPORTED = 15, BF16 = 14, COMPUTE_F32 = 68 };

static float widen(uint16_t value) {
    const uint32_t bits = (uint32_t)value << 16;
    float wide;
    memcpy(&wide, &bits, sizeof(wide));
    return wide;
}

int cublasGemmEx(void * handle, int op_a, int op_b, int m, int n, int k, const float * alpha, const uint16_t * a,
                 int type_a, int lda, const uint16_t * b, int type_b, int ldb, const float * beta, uint16_t * c,
                 int type_c, int ldc, int compute, int algorithm) {
    if (!handle || op_a != TRANSPOSED || op_b != AS_IS || type_a != BF16 || type_b != BF16 || type_c != BF16 ||
        compute != COMPUTE_F32 || *beta != 0 || algorithm != -1) {
        return NOT_SUPPORTED;
    }
    const char * fault = getenv("PLANT_FAULT");
    for (long column = 0; column < n; ++column) {
        for (long row = 0; row < m; ++row) {
            float sum = 0;
            for (long i = 0; i < k; ++i) {
                sum += widen(a[row * lda + i]) * widen(b[column * ldb + i]);
            }
            sum *= fault && strcmp(fault, "gemm") == 0 ? *alpha / 2 : *alpha;
            uint32_t bits;
            memcpy(&bits, &sum, sizeof(bits));
            c[column * ldc + row] = (bits + 0x8000) >> 16;
        }
    }
    return 0;
}

int cublasCreate_v2(void ** handle) {
    *handle = malloc(1);
    return 0;
}

int cublasDestroy_v2(void * handle) {
    free(handle);
    return 0;
}

int cudaDeviceSynchronize(void) {
    return 0;
}
