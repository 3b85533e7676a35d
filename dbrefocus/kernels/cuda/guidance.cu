// H^H (y - H x) for a few transmits, whose residuals fit in registers; tensor cores would mostly
// multiply padding. A thread computes one receiver of one matrix, and writes the squared norm of
// its residual to `energy`.

template <int MAX_TRANSMITS>
__device__ inline float compute_receiver_guidance(const float2* __restrict__ h, const float2* __restrict__ x,
                                                  const float2* __restrict__ y, float2* __restrict__ out,
                                                  int n_transmits, int n_elements, int n_receivers) {
    float2 residual[MAX_TRANSMITS] = {};
    int row_offsets[MAX_TRANSMITS];  // padding transmits repeat the last row, and their residuals are zeroed
#pragma unroll
    for (int k = 0; k < MAX_TRANSMITS; ++k) row_offsets[k] = min(k, n_transmits - 1) * n_elements;
#pragma unroll(32 / MAX_TRANSMITS)
    for (int element = 0; element < n_elements; ++element) {
        const float2 value = x[element * n_receivers];
#pragma unroll
        for (int k = 0; k < MAX_TRANSMITS; ++k) add_product(residual[k], value, h[row_offsets[k] + element]);
    }
    float energy = 0;
#pragma unroll
    for (int k = 0; k < MAX_TRANSMITS; ++k) {
        const float2 measured = k < n_transmits ? y[k * n_receivers] : residual[k];
        residual[k] = {measured.x - residual[k].x, measured.y - residual[k].y};
        energy += residual[k].x * residual[k].x + residual[k].y * residual[k].y;
    }
#pragma unroll(16 / MAX_TRANSMITS)
    for (int element = 0; element < n_elements; ++element) {
        float2 sum = {};
#pragma unroll
        for (int k = 0; k < MAX_TRANSMITS; ++k) add_conjugate_product(sum, residual[k], h[row_offsets[k] + element]);
        out[element * n_receivers] = sum;
    }
    return energy;
}

// The grid is (bin and receiver, sample).
extern "C" __global__ void guidance(const float2* h, const float2* x, const float2* y, float2* out, float* energy,
                                    int n_bins, int n_transmits, int n_elements, int n_receivers) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    const int receiver = index % n_receivers;
    const long long bin = index / n_receivers;
    const long long matrix = (long long)blockIdx.y * n_bins + bin;
    if (bin >= n_bins) return;
    const long long offset = matrix * n_elements * n_receivers + receiver;
    h += bin * n_transmits * n_elements;
    y += bin * n_transmits * n_receivers + receiver;
    x += offset;
    out += offset;
    energy += matrix * n_receivers + receiver;
    if (n_transmits <= 4)
        *energy = compute_receiver_guidance<4>(h, x, y, out, n_transmits, n_elements, n_receivers);
    else if (n_transmits <= 8)
        *energy = compute_receiver_guidance<8>(h, x, y, out, n_transmits, n_elements, n_receivers);
    else
        *energy = compute_receiver_guidance<16>(h, x, y, out, n_transmits, n_elements, n_receivers);
}
