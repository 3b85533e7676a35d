// Transmit weights applied to the spectra of pairs, and the adjoint. Adjacent threads process
// adjacent bins. The elements here are a slab's skeleton elements. `weight` is (patch, element,
// transmit, bin), and so is each batch item of `echoes`.

constexpr int RECEIVERS_PER_THREAD = 4;  // in the adjoint

// Returns the index of the pair (low, high), with low <= high, in the order of torch.triu_indices.
__device__ inline int get_pair_index(int low, int high, int n_elements) {
    return low * n_elements - low * (low + 1) / 2 + high;
}

// The grid is (receiver and bin, transmit, batch and patch).
extern "C" __global__ void encode_transmits(const float2* weight, const float2* pair_spectra, float2* echoes,
                                            int n_patches, int n_elements, int n_transmits, int n_bins, int first_bin,
                                            int fft_length) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    const int rx = index / n_bins;
    const int bin = index % n_bins;
    if (rx >= n_elements) return;
    const long long patch = blockIdx.z;
    const long long row_size = n_transmits * n_bins;
    const long long column = blockIdx.y * n_bins + bin;
    weight += patch % n_patches * n_elements * row_size + column;
    pair_spectra += patch * (n_elements * (n_elements + 1) / 2) * fft_length + (first_bin + bin + fft_length) % fft_length;
    float2 sum = {};
#pragma unroll 8
    for (int tx = 0; tx < n_elements; ++tx) {
        const long long pair = get_pair_index(min(tx, rx), max(tx, rx), n_elements);
        add_product(sum, pair_spectra[pair * fft_length], weight[tx * row_size]);
    }
    echoes[(patch * n_elements + rx) * row_size + column] = sum;
}

// The grid is (element and FFT bin, group of receivers, batch and patch). Bins beyond `n_bins` are zeroed.
extern "C" __global__ void encode_transmits_adjoint(const float2* weight, float2* pair_spectra, const float2* echoes,
                                                    int n_patches, int n_elements, int n_transmits, int n_bins,
                                                    int first_bin, int fft_length) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    const int tx = index / fft_length;
    const int bin = index % fft_length;
    const int first_rx = RECEIVERS_PER_THREAD * blockIdx.y;
    if (tx >= n_elements || tx >= first_rx + RECEIVERS_PER_THREAD) return;
    const long long patch = blockIdx.z;
    const long long row_size = n_transmits * n_bins;
    weight += patch % n_patches * n_elements * row_size;
    echoes += patch * n_elements * row_size;
    pair_spectra += patch * (n_elements * (n_elements + 1) / 2) * fft_length + (first_bin + bin + fft_length) % fft_length;
    float2 sums[RECEIVERS_PER_THREAD] = {};
    for (int column = bin; bin < n_bins && column < row_size; column += n_bins) {
        const float2 tx_weight = weight[tx * row_size + column];
        const float2 tx_echo = echoes[tx * row_size + column];
#pragma unroll
        for (int j = 0; j < RECEIVERS_PER_THREAD; ++j) {
            const int rx = min(first_rx + j, n_elements - 1);
            add_conjugate_product(sums[j], echoes[rx * row_size + column], tx_weight);
            add_conjugate_product(sums[j], tx_echo, weight[rx * row_size + column]);
        }
    }
#pragma unroll
    for (int j = 0; j < RECEIVERS_PER_THREAD; ++j) {
        const int rx = first_rx + j;
        const float scale = rx == tx ? 0.5f : 1.0f;  // an element paired with itself was counted twice
        if (rx >= tx && rx < n_elements) {
            const long long pair = get_pair_index(tx, rx, n_elements);
            pair_spectra[pair * fft_length] = {sums[j].x * scale, sums[j].y * scale};
        }
    }
}
