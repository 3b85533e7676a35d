// A Gaussian-weighted moving average along axis 1 of (batch, row, column), with one thread for each
// output. `width` is the standard deviation and `radius` the window's half length, both in rows.

extern "C" __global__ void smooth(const float* values, float* out, int n_values, int n_rows, int n_columns, int radius,
                                  float width) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    const int row = index / n_columns % n_rows;
    if (index >= n_values) return;
    const float exponent_scale = -0.5f / (width * width);
    float weighted_sum = 0;
    float weight_sum = 0;
#pragma unroll 4
    for (int offset = max(-radius, -row); offset <= min(radius, n_rows - 1 - row); ++offset) {
        const float weight = expf(exponent_scale * offset * offset);
        weighted_sum += weight * values[index + offset * n_columns];
        weight_sum += weight;
    }
    out[index] = weighted_sum / weight_sum;
}
