// Gathering a slab's pixels from an image, and interpolating from its skeleton elements to every
// element, with their adjoints. slab.py defines the tables. Adjacent threads process adjacent bins,
// and each thread computes one group of elements or of skeleton elements.

constexpr int BIN_BLOCK_SIZE = 16;     // as in slab.py
constexpr int ELEMENT_GROUP_SIZE = 4;  // as in table.py

// The grid is (pixel of the slab, image).
extern "C" __global__ void gather_pixels(const long long* pixel_indices, const float2* images, float2* values,
                                         int n_pixels, int image_size) {
    const long long index = blockIdx.x * blockDim.x + threadIdx.x;
    const long long image = blockIdx.y;
    if (index < n_pixels)
        values[image * n_pixels + index] =
            pixel_indices[index] < 0 ? float2{} : images[image * image_size + pixel_indices[index]];
}

extern "C" __global__ void gather_pixels_adjoint(const long long* pixel_indices, float2* images, const float2* values,
                                                 int n_pixels, int image_size) {
    const long long index = blockIdx.x * blockDim.x + threadIdx.x;
    const long long image = blockIdx.y;
    if (index < n_pixels && pixel_indices[index] >= 0)
        images[image * image_size + pixel_indices[index]] = values[image * n_pixels + index];
}

// `table_row` indexes (patch, element).
__device__ inline float2 compute_delay_phasor(const float2* fine_phasors, const float2* coarse_phasors,
                                              long long table_row, int bin, int n_bins) {
    return multiply_complex(fine_phasors[table_row * BIN_BLOCK_SIZE + bin % BIN_BLOCK_SIZE],
                            coarse_phasors[table_row * (n_bins / BIN_BLOCK_SIZE) + bin / BIN_BLOCK_SIZE]);
}

// Returns the index of a spectrum in `echoes`. Multistatic echoes store only column <= element.
__device__ inline long long get_spectrum_index(int image, int element, int column, int n_columns, int n_elements,
                                               int is_multistatic) {
    return is_multistatic
               ? (long long)image * (n_elements * (n_elements + 1) / 2) + get_pair_index(column, element, n_elements)
               : ((long long)image * n_elements + element) * n_columns + column;
}

// The grid is (column and bin, group of elements, image). `rank` is the number of skeleton elements.
extern "C" __global__ void interpolate_to_elements(
    const float* matrices, const float2* fine_phasors, const float2* coarse_phasors, const int* active_ranges,
    const float2* bin_gains, const float2* skeleton_spectra, float2* echoes, int n_patches, int rank, int n_columns,
    int n_bins, int n_elements, int is_multistatic) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    const int column = index / n_bins;
    const int bin = index % n_bins;
    const int group_start = ELEMENT_GROUP_SIZE * blockIdx.y;
    const int n_padded_elements = (n_elements + ELEMENT_GROUP_SIZE - 1) / ELEMENT_GROUP_SIZE * ELEMENT_GROUP_SIZE;
    if (column >= n_columns || (is_multistatic && column >= group_start + ELEMENT_GROUP_SIZE)) return;
    const long long row_size = n_columns * n_bins;
    float2 totals[ELEMENT_GROUP_SIZE] = {};
    for (int patch = 0; patch < n_patches; ++patch) {
        if (group_start < active_ranges[2 * patch] || group_start >= active_ranges[2 * patch + 1]) continue;
        const long long table_row = (long long)patch * n_padded_elements + group_start;
        const float2* source = skeleton_spectra + ((long long)blockIdx.z * n_patches + patch) * rank * row_size + index;
        float2 sums[ELEMENT_GROUP_SIZE] = {};
#pragma unroll 4
        for (int skeleton_element = 0; skeleton_element < rank; ++skeleton_element) {
            const float2 value = source[skeleton_element * row_size];
#pragma unroll
            for (int j = 0; j < ELEMENT_GROUP_SIZE; ++j) {
                const float coefficient = matrices[(table_row + j) * rank + skeleton_element];
                sums[j].x += coefficient * value.x;
                sums[j].y += coefficient * value.y;
            }
        }
#pragma unroll
        for (int j = 0; j < ELEMENT_GROUP_SIZE; ++j)
            add_product(totals[j], sums[j],
                        compute_delay_phasor(fine_phasors, coarse_phasors, table_row + j, bin, n_bins));
    }
#pragma unroll
    for (int j = 0; j < ELEMENT_GROUP_SIZE; ++j) {
        const int element = group_start + j;
        if (element < n_elements && !(is_multistatic && column > element))
            echoes[get_spectrum_index(blockIdx.z, element, column, n_columns, n_elements, is_multistatic) * n_bins + bin] =
                multiply_complex(totals[j], bin_gains[bin]);
    }
}

// The grid is (column and bin, group of skeleton elements, image and patch).
extern "C" __global__ void interpolate_to_elements_adjoint(
    const float* matrices, const float2* fine_phasors, const float2* coarse_phasors, const int* active_ranges,
    const float2* bin_gains, float2* skeleton_spectra, const float2* echoes, int n_patches, int rank, int n_columns,
    int n_bins, int n_elements, int is_multistatic) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    const int column = index / n_bins;
    const int bin = index % n_bins;
    const int group_start = ELEMENT_GROUP_SIZE * blockIdx.y;
    const int n_padded_elements = (n_elements + ELEMENT_GROUP_SIZE - 1) / ELEMENT_GROUP_SIZE * ELEMENT_GROUP_SIZE;
    const int image = blockIdx.z / n_patches;
    const int patch = blockIdx.z % n_patches;
    if (column >= n_columns) return;
    float2 sums[ELEMENT_GROUP_SIZE] = {};
    const int first_element = max(active_ranges[2 * patch], is_multistatic ? column : 0);
#pragma unroll 4
    for (int element = first_element; element < min(active_ranges[2 * patch + 1], n_elements); ++element) {
        const long long table_row = (long long)patch * n_padded_elements + element;
        const long long spectrum = get_spectrum_index(image, element, column, n_columns, n_elements, is_multistatic);
        float2 value = {};
        add_conjugate_product(value, echoes[spectrum * n_bins + bin],
                              compute_delay_phasor(fine_phasors, coarse_phasors, table_row, bin, n_bins));
#pragma unroll
        for (int j = 0; j < ELEMENT_GROUP_SIZE; ++j) {
            const float coefficient = matrices[table_row * rank + group_start + j];
            sums[j].x += coefficient * value.x;
            sums[j].y += coefficient * value.y;
        }
    }
#pragma unroll
    for (int j = 0; j < ELEMENT_GROUP_SIZE; ++j)
        skeleton_spectra[((long long)blockIdx.z * rank + group_start + j) * n_columns * n_bins + index] =
            multiply_complex(sums[j], {bin_gains[bin].x, -bin_gains[bin].y});
}
