// The softmax of each row, one warp to a row. A constant width unrolls the loops.
extern "C" __global__ void softmax(const float* __restrict__ in, float* __restrict__ out,
                                   long long rows, int width) {
    long long row = (blockIdx.x * (long long)blockDim.x + threadIdx.x) / 32;
    if (row >= rows) return;
    in += row * width;
    out += row * width;
    int lane = threadIdx.x % 32;

    float most = -3.402823466e38f;
    for (int start = 0; start < width; start += 32)
        if (start + lane < width) most = fmaxf(most, in[start + lane]);
    for (int step = 16; step > 0; step /= 2) most = fmaxf(most, __shfl_xor_sync(~0u, most, step));

    float sum = 0;
    for (int start = 0; start < width; start += 32)
        if (start + lane < width) sum += __expf(in[start + lane] - most);
    for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);

    float scale = 1 / sum;
    for (int start = 0; start < width; start += 32)
        if (start + lane < width) out[start + lane] = __expf(in[start + lane] - most) * scale;
}
