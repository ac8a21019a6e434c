// Transposes each matrix of a batch, one element to a thread.
extern "C" __global__ void transpose(const float* __restrict__ in, float* __restrict__ out,
                                     long long batch, long long height, long long width) {
    long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (i >= batch * height * width) return;
    long long column = i % width;
    long long row = i / width % height;
    long long matrix = i / (width * height);
    out[(matrix * width + column) * height + row] = in[i];
}
