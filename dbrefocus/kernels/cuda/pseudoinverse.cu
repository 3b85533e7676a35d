// The regularised pseudoinverse H^H (H H^H + damping^2 I)^-1, one thread block for each frequency.
//
// H is (n_rows, n_columns) with n_rows <= n_columns, and the result is (n_columns, n_rows). The Gram
// matrix squares the condition number, so the work is done in double precision. Its packed lower
// triangle and the solution are in shared memory if `global_workspace` is null.

// Returns sum - a * conj(b).
__device__ inline double2 subtract_product(double2 sum, double2 a, double2 b) {
    return {sum.x - a.x * b.x - a.y * b.y, sum.y - a.y * b.x + a.x * b.y};
}
__device__ inline double2 to_double(float2 a) { return {a.x, a.y}; }
__device__ inline double2 conjugate(double2 a) { return {a.x, -a.y}; }
__device__ inline double2 scale_complex(double2 a, double factor) { return {a.x * factor, a.y * factor}; }
__device__ inline int get_packed_index(int row, int column) { return row * (row + 1) / 2 + column; }

extern "C" __global__ void __launch_bounds__(1024)
pseudoinverse(const float2* h_batch, const float* damping, float2* out_batch, double2* global_workspace, int n_rows,
              int n_columns) {
    extern __shared__ double2 shared_memory[];
    const long long matrix = blockIdx.x;
    const int thread = threadIdx.x;
    const int n_threads = blockDim.x;
    const int size = n_rows * n_columns;
    const float2* h = h_batch + matrix * size;
    double2* factor = global_workspace ? global_workspace + matrix * (get_packed_index(n_rows, 0) + size) : shared_memory;
    double2* x = factor + get_packed_index(n_rows, 0);

    // Stage H transposed, so that adjacent threads read adjacent rows of it.
    for (int index = thread; index < size; index += n_threads)
        x[index % n_columns * n_rows + index / n_columns] = to_double(h[index]);
    __syncthreads();
    for (int index = thread; index < n_rows * n_rows; index += n_threads) {
        const int i = index / n_rows;
        const int j = index % n_rows;
        if (j > i) continue;
        double2 negated_sum = {i == j ? -(double)damping[matrix] * damping[matrix] : 0.0, 0.0};
        for (int column = 0; column < n_columns; ++column)
            negated_sum = subtract_product(negated_sum, x[column * n_rows + i], x[column * n_rows + j]);
        factor[get_packed_index(i, j)] = scale_complex(negated_sum, -1.0);
    }
    __syncthreads();
    for (int index = thread; index < size; index += n_threads) x[index] = to_double(h[index]);

    // Gram = L D L^H, with each column of L left scaled by its pivot, so that a step needs just
    // one barrier. The same eliminations, applied to H, are the forward substitution.
    for (int k = 0; k < n_rows - 1; ++k) {
        __syncthreads();
        const double inverse_pivot = 1.0 / factor[get_packed_index(k, k)].x;
        const int n_remaining_rows = n_rows - k - 1;
        const int width = n_remaining_rows + n_columns;
        for (int index = thread; index < n_remaining_rows * width; index += n_threads) {
            const int i = k + 1 + index / width;
            const int column = index % width;
            const int j = k + 1 + column - n_columns;
            const double2 ratio = scale_complex(factor[get_packed_index(i, k)], inverse_pivot);
            if (column < n_columns) {
                x[i * n_columns + column] =
                    subtract_product(x[i * n_columns + column], ratio, conjugate(x[k * n_columns + column]));
            } else if (j <= i) {
                factor[get_packed_index(i, j)] =
                    subtract_product(factor[get_packed_index(i, j)], ratio, factor[get_packed_index(j, k)]);
            }
        }
    }
    // Back substitution. At step k, row k is solved except for the division by its pivot.
    for (int k = n_rows - 1; k > 0; --k) {
        __syncthreads();
        const double inverse_pivot = 1.0 / factor[get_packed_index(k, k)].x;
        for (int index = thread; index < k * n_columns; index += n_threads) {
            const double2 solution = scale_complex(x[k * n_columns + index % n_columns], inverse_pivot);
            x[index] = subtract_product(x[index], solution, factor[get_packed_index(k, index / n_columns)]);
        }
    }
    __syncthreads();
    for (int index = thread; index < size; index += n_threads) {
        const int i = index % n_rows;
        const double2 value = scale_complex(x[i * n_columns + index / n_rows], 1.0 / factor[get_packed_index(i, i)].x);
        out_batch[matrix * size + index] = {(float)value.x, (float)-value.y};
    }
}
