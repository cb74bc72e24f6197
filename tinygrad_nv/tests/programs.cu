// Small programs for nvcc. The simulator runs the PTX that it makes of them.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_pipeline_primitives.h>
#include <mma.h>

using namespace nvcuda;
#define KERNEL extern "C" __global__ void
#define ME (blockIdx.x * blockDim.x + threadIdx.x)

KERNEL saxpy(float *y, int n, const float *x, float a) {
  for (int i = ME; i < n; i += gridDim.x * blockDim.x) y[i] += a * x[i];
}

KERNEL collatz(int *steps) {
  int count = 0;
  for (unsigned long long n = ME + 1; n != 1; count++) n = n % 2 ? 3 * n + 1 : n / 2;
  steps[ME] = count;
}

KERNEL sort_rows(short *rows, int length) {
  short row[24];
  for (int i = 0; i < length; i++) {
    int j = i;
    short x = rows[ME * length + i];
    for (; j > 0 && row[j - 1] > x; j--) row[j] = row[j - 1];
    row[j] = x;
  }
  for (int i = 0; i < length; i++) rows[ME * length + i] = row[i];
}

KERNEL block_sums(double *sums, const double *x) {
  extern __shared__ double partial[];
  partial[threadIdx.x] = x[ME];
  for (int half = blockDim.x / 2; half; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) partial[threadIdx.x] += partial[threadIdx.x + half];
  }
  if (threadIdx.x == 0) sums[blockIdx.x] = partial[0];
}

KERNEL warps(int *out, const int *in) {
  int x = in[ME], scan = x, most = x;
  for (int step = 1; step < 32; step *= 2) {
    int before = __shfl_up_sync(~0u, scan, step);
    if (threadIdx.x % 32 >= step) scan += before;
    most = max(most, __shfl_xor_sync(~0u, most, step));
  }
  int results[] = {scan, most, __shfl_sync(~0u, x, 3, 8), __shfl_down_sync(~0u, x, 2, 16),
                   (int)__ballot_sync(~0u, x > 0), __all_sync(~0u, x > -95), __any_sync(~0u, x > 95)};
  for (int i = 0; i < 7; i++) out[ME * 7 + i] = results[i];
}

template <int WIDTH> __device__ void transpose(float *out, const float *in) {
  __shared__ float tile[32][WIDTH];
  int x = threadIdx.x, y = threadIdx.y;
  tile[y][x] = in[(blockIdx.y * 32 + y) * gridDim.x * 32 + blockIdx.x * 32 + x];
  __syncthreads();
  out[(blockIdx.x * 32 + y) * gridDim.y * 32 + blockIdx.y * 32 + x] = tile[x][y];
}
KERNEL transpose_32(float *out, const float *in) { transpose<32>(out, in); }
KERNEL transpose_33(float *out, const float *in) { transpose<33>(out, in); }

KERNEL reverse_tiles(int4 *out, const int4 *in, int tiles) {
  __shared__ int4 stages[2][64];
  int me = threadIdx.x;
  __pipeline_memcpy_async(&stages[0][me], &in[me], 16);
  __pipeline_commit();
  for (int tile = 0; tile < tiles; tile++) {
    if (tile + 1 < tiles) __pipeline_memcpy_async(&stages[~tile & 1][me], &in[tile * 64 + 64 + me], 16);
    __pipeline_commit();
    __pipeline_wait_prior(1);
    __syncthreads();
    out[tile * 64 + me] = stages[tile & 1][63 - me];
    __syncthreads();
  }
}

KERNEL integers(long long *out, const long long *pairs) {
  long long a = pairs[2 * ME], b = pairs[2 * ME + 1];
  int x = a, y = b;
  long long results[] = {
      a / b, a % b, __mul64hi(a, b), (long long)__umul64hi(a, b), x / y, x % 7, __mulhi(x, y),
      (long long)x * y, a >> (y & 63), (unsigned)x >> (y & 31), __popcll(a), __clz(x),
      __byte_perm(x, y, 0x6241), __funnelshift_l(x, y, a >> 40), __dp4a(x, y, 5), (x << 9) >> 20,
      abs((short)x), min((unsigned)x, (unsigned)y)};
  for (int i = 0; i < 18; i++) out[ME * 18 + i] = results[i];
}

KERNEL functions(float *out, const float *in) {
  float x = in[ME];
  float results[] = {expf(x), logf(x * x), tanhf(x), erff(x), sqrtf(fabsf(x)), 1 / x, atanf(x),
                     (float)exp((double)x), floorf(x), rintf(x), fminf(x, 0.5f), __saturatef(x)};
  for (int i = 0; i < 12; i++) out[ME * 12 + i] = results[i];
}

KERNEL roundings(float *out, const float *in) {
  float x = in[ME];
  __half2 pair = __floats2half2_rn(x, 3);
  float results[] = {
      __half2float(__float2half(x)), __bfloat162float(__float2bfloat16(x)), (float)__nv_fp8_e4m3(x),
      (float)__nv_fp8_e5m2(x), __low2float(__hmul2(pair, __lowhigh2highlow(pair))),
      __bfloat162float(__float2bfloat16_rz(x)), (float)__float2int_rz(x)};
  for (int i = 0; i < 7; i++) out[ME * 7 + i] = results[i];
}

// out = 2 * (a @ b + out), a warp to a tile. The right factor is stored column by column.
template <int M, int N, int K, class Stored, class Factor, class Total>
__device__ void product(Total *out, const Stored *a, const Stored *b, int columns, int depth) {
  int row = blockIdx.x * M, column = threadIdx.x / 32 * N;
  wmma::fragment<wmma::matrix_a, M, N, K, Factor, wmma::row_major> left;
  wmma::fragment<wmma::matrix_b, M, N, K, Factor, wmma::col_major> right;
  wmma::fragment<wmma::accumulator, M, N, K, Total> total;
  out += row * columns + column;
  wmma::load_matrix_sync(total, out, columns, wmma::mem_row_major);
  for (int k = 0; k < depth; k += K) {
    wmma::load_matrix_sync(left, a + row * depth + k, depth);
    wmma::load_matrix_sync(right, b + column * depth + k, depth);
    wmma::mma_sync(total, left, right, total);
  }
  for (int i = 0; i < total.num_elements; i++) total.x[i] += total.x[i];
  wmma::store_matrix_sync(out, total, columns, wmma::mem_row_major);
}
#define PRODUCT(name, M, N, K, Stored, Factor, Total)                                    \
  KERNEL name(Total *out, const Stored *a, const Stored *b, int columns, int depth) {    \
    product<M, N, K, Stored, Factor, Total>(out, a, b, columns, depth);                  \
  }
PRODUCT(wmma_half, 16, 16, 16, half, half, float)
PRODUCT(wmma_tall, 32, 8, 16, half, half, half)
PRODUCT(wmma_bfloat, 8, 32, 16, __nv_bfloat16, __nv_bfloat16, float)
PRODUCT(wmma_bytes, 16, 16, 16, signed char, signed char, int)
PRODUCT(wmma_tf32, 16, 16, 8, float, wmma::precision::tf32, float)
