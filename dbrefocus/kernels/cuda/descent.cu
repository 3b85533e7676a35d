// One solver iteration in two launches: each thread block's partial inner products, then the update.
// The grid is (block, frame). No sum is atomic, so the result is deterministic. `descend` in
// reference.py defines the operands.

constexpr int N_TERMS = 9;                // the upper triangle of a 3 x 4 system: 00 01 02 03 11 12 13 22 23
constexpr double ABSOLUTE_RIDGE = 1e-30;  // as in descent.py

// Leaves each term's sum over the block's threads in `scratch[term * blockDim.x]`.
__device__ inline void sum_over_block(const double (&terms)[N_TERMS], double* scratch) {
    for (int k = 0; k < N_TERMS; ++k) scratch[k * blockDim.x + threadIdx.x] = terms[k];
    for (int stride = blockDim.x / 2; stride > 0; stride /= 2) {
        __syncthreads();
        for (int k = 0; k < N_TERMS && threadIdx.x < stride; ++k)
            scratch[k * blockDim.x + threadIdx.x] += scratch[k * blockDim.x + threadIdx.x + stride];
    }
    __syncthreads();
}

extern "C" __global__ void compute_descent_products(const float* basis, const float* echoes, const float* weighted,
                                                    const float* variance, double* block_sums, int image_floats,
                                                    int frame_floats, float frame_weight) {
    extern __shared__ double2 shared_memory[];
    const long long frame = blockIdx.y;
    const long long start = blockIdx.x * blockDim.x + threadIdx.x;
    const long long stride = gridDim.x * blockDim.x;
    float prior_products[N_TERMS] = {};
    float data_products[N_TERMS] = {};
    for (long long index = start; index < image_floats; index += stride) {
        const float* column = basis + frame * 3 * image_floats + index;
        const float x[4] = {column[0], column[image_floats], column[2LL * image_floats], -column[2LL * image_floats]};
        const float precision = 1 / variance[index / 2];
#pragma unroll
        for (int i = 0; i < 3; ++i)
#pragma unroll
            for (int j = i; j < 4; ++j) prior_products[i * (7 - i) / 2 + j] += x[i] * precision * x[j];
    }
    for (long long index = start; index < frame_floats; index += stride) {
        const long long offset = frame * 4 * frame_floats + index;
        const long long row_size = frame_floats;
        const float y[4] = {echoes[offset], echoes[offset + row_size], echoes[offset + 2 * row_size],
                            echoes[offset + 3 * row_size]};
#pragma unroll
        for (int i = 0; i < 3; ++i)
#pragma unroll
            for (int j = i; j < 4; ++j) data_products[i * (7 - i) / 2 + j] += weighted[offset + i * row_size] * y[j];
    }
    double terms[N_TERMS];
    double* scratch = (double*)shared_memory;
    for (int k = 0; k < N_TERMS; ++k) terms[k] = prior_products[k] + (double)frame_weight * data_products[k];
    sum_over_block(terms, scratch);
    if (threadIdx.x < N_TERMS)
        block_sums[(frame * gridDim.x + blockIdx.x) * N_TERMS + threadIdx.x] = scratch[threadIdx.x * blockDim.x];
}

// The rows are the search direction, the previous step, the solution and optionally the residual.
__device__ inline void update_rows(float* rows, int n_rows, long long row_size, float alpha, float beta, float gamma) {
    rows += blockIdx.y * n_rows * row_size;
    for (long long index = blockIdx.x * blockDim.x + threadIdx.x; index < row_size; index += gridDim.x * blockDim.x) {
        const float step = alpha * rows[index] + beta * rows[index + row_size] + gamma * rows[index + 2 * row_size];
        rows[index + row_size] = step;
        rows[index + 2 * row_size] += step;
        if (n_rows == 4) rows[index + 3 * row_size] -= step;
    }
}

extern "C" __global__ void apply_descent_step(float* basis, float* echoes, float* weighted, const double* block_sums,
                                              int image_floats, int frame_floats, int sum_over_frames,
                                              float relative_ridge) {
    extern __shared__ double2 shared_memory[];
    const int first_block = sum_over_frames ? 0 : blockIdx.y * gridDim.x;
    const int n_blocks = gridDim.x * (sum_over_frames ? gridDim.y : 1);
    double terms[N_TERMS] = {};
    double* scratch = (double*)shared_memory;
    for (int block = first_block + threadIdx.x; block < first_block + n_blocks; block += blockDim.x)
        for (int k = 0; k < N_TERMS; ++k) terms[k] += block_sums[block * N_TERMS + k];
    sum_over_block(terms, scratch);
    for (int k = 0; k < N_TERMS; ++k) terms[k] = scratch[k * blockDim.x];

    // Cramer's rule, with the symmetric Gram matrix g, its cofactors c and the right-hand side b.
    const double diagonal_scale = 1.0 + relative_ridge;
    const double g00 = terms[0] * diagonal_scale + ABSOLUTE_RIDGE;
    const double g11 = terms[4] * diagonal_scale + ABSOLUTE_RIDGE;
    const double g22 = terms[7] * diagonal_scale + ABSOLUTE_RIDGE;
    const double g01 = terms[1], g02 = terms[2], g12 = terms[5];
    const double b0 = terms[3], b1 = terms[6], b2 = terms[8];
    const double c00 = g11 * g22 - g12 * g12;
    const double c01 = g02 * g12 - g01 * g22;
    const double c02 = g01 * g12 - g02 * g11;
    const double c11 = g00 * g22 - g02 * g02;
    const double c12 = g01 * g02 - g00 * g12;
    const double c22 = g00 * g11 - g01 * g01;
    const double determinant = g00 * c00 + g01 * c01 + g02 * c02;
    const float alpha = (c00 * b0 + c01 * b1 + c02 * b2) / determinant;
    const float beta = (c01 * b0 + c11 * b1 + c12 * b2) / determinant;
    const float gamma = (c02 * b0 + c12 * b1 + c22 * b2) / determinant;
    update_rows(basis, 3, image_floats, alpha, beta, gamma);
    update_rows(echoes, 4, frame_floats, alpha, beta, gamma);
    update_rows(weighted, 4, frame_floats, alpha, beta, gamma);
}
