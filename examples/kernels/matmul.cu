// Shapewise makes this `int` while the extents below are small. The default lets nvcc build the file.
#ifndef SHAPEWISE_INDEX
#define SHAPEWISE_INDEX long long
#endif
using index_t = SHAPEWISE_INDEX;

#ifndef TILE
#define TILE 16
#endif

// c = a @ b, for blocks of TILE by TILE threads.
// shapewise extents: m * k, k * n, m * n
extern "C" __global__ void matmul(const float* __restrict__ a, const float* __restrict__ b,
                                  float* __restrict__ c, index_t m, index_t n, index_t k) {
    __shared__ float left[TILE][TILE], right[TILE][TILE];
    int x = threadIdx.x, y = threadIdx.y;
    index_t row = (index_t)blockIdx.x * TILE + y, column = (index_t)blockIdx.y * TILE + x;
    float sum = 0;
#pragma unroll 1
    for (index_t start = 0; start < k; start += TILE) {
        left[y][x] = row < m && start + x < k ? a[row * k + start + x] : 0;
        right[y][x] = start + y < k && column < n ? b[(start + y) * n + column] : 0;
        __syncthreads();
        for (int i = 0; i < TILE; i++) sum += left[y][i] * right[i][x];
        __syncthreads();
    }
    if (row < m && column < n) c[row * n + column] = sum;
}
