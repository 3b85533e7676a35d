// Scattering and delay-and-sum. A thread block processes 4 x 4 element pairs, two images and one
// block of pixels. table.py defines the tables. `tx` and `rx` denote a pair's two elements.
//
// That makes 32 traces. The window of samples that the pixels touch stays in shared memory, with
// one bank for each trace. A thread processes one pixel, and its k-th access is to trace k ^ lane.
// So the threads of a warp have no bank conflicts, whatever their delays are.

constexpr int FRACTION_BITS = 6;  // of a fixed-point delay, as in table.py

struct TravelTable {
    const int4 *delay, *block_delay_ranges;
    const float4* weight;
    int n_groups, n_pixels, n_pixel_blocks, n_elements, first_sample;  // the counts are per patch
};

template <typename T> __device__ inline void swap_if(bool condition, T& a, T& b) {
    const T first = condition ? b : a;
    b = condition ? a : b;
    a = first;
}

// values[k] = values[k ^ mask], with no dynamic indexing, so that `values` stays in registers.
template <typename T> __device__ inline void permute_by_xor(T (&values)[4], int mask) {
    swap_if(mask & 1, values[0], values[1]);
    swap_if(mask & 1, values[2], values[3]);
    swap_if(mask & 2, values[0], values[2]);
    swap_if(mask & 2, values[1], values[3]);
}

// One element group's weights and delays at one pixel. The delays are relative to `min_delay`.
struct GroupPaths {
    int delay[4];
    float2 weight[4];

    __device__ GroupPaths(const TravelTable& table, long long index, int4 min_delay, int xor_mask) {
        const int4 absolute_delay = table.delay[index];
        const float4 low = table.weight[2 * index];
        const float4 high = table.weight[2 * index + 1];
        delay[0] = absolute_delay.x - min_delay.x;
        delay[1] = absolute_delay.y - min_delay.y;
        delay[2] = absolute_delay.z - min_delay.z;
        delay[3] = absolute_delay.w - min_delay.w;
        weight[0] = {low.x, low.y};
        weight[1] = {low.z, low.w};
        weight[2] = {high.x, high.y};
        weight[3] = {high.z, high.w};
        permute_by_xor(delay, xor_mask);
        permute_by_xor(weight, xor_mask);
    }
};

// The work of one thread block. Bank b holds image b / 16, tx = b / 4 % 4 and rx = b % 4.
struct BlockWork {
    int patch, first_image, tx_group, rx_group, first_pixel, end_pixel, span_samples;
    long long tx_offset, rx_offset;   // of each group's first pixel in the table
    int4 tx_min_delay, rx_min_delay;  // whole samples, so subtracting them keeps the fractions
    long long trace;                  // the trace of this thread's bank, or -1 if there is none
    int window_start;                 // the sample of that trace at which its first window starts

    __device__ BlockWork(const TravelTable& table, int n_images) {
        const int n_elements = table.n_elements;
        const int n_patches = gridDim.y / table.n_pixel_blocks;
        const int pixel_block = blockIdx.y % table.n_pixel_blocks;
        patch = blockIdx.y / table.n_pixel_blocks;
        first_image = 2 * blockIdx.z;
        // blockIdx.x indexes the upper triangle of (tx_group, rx_group), row by row.
        tx_group = 0;
        rx_group = blockIdx.x;
        while (rx_group >= table.n_groups) rx_group -= table.n_groups - ++tx_group;
        const int pixels_per_block = (table.n_pixels + table.n_pixel_blocks - 1) / table.n_pixel_blocks;
        first_pixel = pixel_block * pixels_per_block;
        end_pixel = min(first_pixel + pixels_per_block, table.n_pixels);
        const long long tx_row = patch * table.n_groups + tx_group;
        const long long rx_row = patch * table.n_groups + rx_group;
        const int4* tx_range = table.block_delay_ranges + 2 * (tx_row * table.n_pixel_blocks + pixel_block);
        const int4* rx_range = table.block_delay_ranges + 2 * (rx_row * table.n_pixel_blocks + pixel_block);
        tx_min_delay = floor_to_samples(tx_range[0]);
        rx_min_delay = floor_to_samples(rx_range[0]);
        const int span = get_max_difference(tx_min_delay, tx_range[1]) + get_max_difference(rx_min_delay, rx_range[1]);
        span_samples = (span >> FRACTION_BITS) + 1;
        tx_offset = tx_row * table.n_pixels;
        rx_offset = rx_row * table.n_pixels;

        const int bank = threadIdx.x % 32;
        const int image = first_image + bank / 16;
        const int tx = 4 * tx_group + bank / 4 % 4;
        const int rx = 4 * rx_group + bank % 4;
        const long long first_trace = ((long long)image * n_patches + patch) * (n_elements * (n_elements + 1) / 2);
        trace = first_trace + tx * n_elements - tx * (tx + 1) / 2 + rx;
        if (image >= n_images || tx > rx || rx >= n_elements) trace = -1;
        const int min_delay = get_component(tx_min_delay, tx % 4) + get_component(rx_min_delay, rx % 4);
        window_start = (min_delay >> FRACTION_BITS) + table.first_sample;
    }
    __device__ long long get_pixel_offset(const TravelTable& table, int image, int pixel) const {
        return ((long long)image * (gridDim.y / table.n_pixel_blocks) + patch) * table.n_pixels + pixel;
    }
    __device__ static int4 floor_to_samples(int4 delay) {
        return {delay.x >> FRACTION_BITS << FRACTION_BITS, delay.y >> FRACTION_BITS << FRACTION_BITS,
                delay.z >> FRACTION_BITS << FRACTION_BITS, delay.w >> FRACTION_BITS << FRACTION_BITS};
    }
    __device__ static int get_max_difference(int4 low, int4 high) {
        return max(max(high.x - low.x, high.y - low.y), max(high.z - low.z, high.w - low.w));
    }
    __device__ static int get_component(int4 values, int index) {
        return index == 0 ? values.x : index == 1 ? values.y : index == 2 ? values.z : values.w;
    }
};

// Returns the fraction of a fixed-point delay, by inserting it in the mantissa of a float in [1, 2).
__device__ inline float get_delay_fraction(int delay) {
    return __int_as_float(0x3f800000 | delay << (23 - FRACTION_BITS) & 0x007fffff) - 1.0f;
}

// Returns a * b, which must be below 2^22, rounded to an integer. Adding 1.5 * 2^23 (0x4b400000 as
// bits) leaves the integer in the mantissa, and avoids the slow conversion unit.
__device__ inline int round_product(float a, float b) {
    return __float_as_int(fmaf(a, b, 12582912.0f)) - 0x4b400000;
}

constexpr float FIXED_POINT_LIMIT = 2.1e9f;  // just below 2^31
constexpr int MIN_HEADROOM_TERMS = 512;      // keeps a single term below 2^22, for round_product
constexpr float MIN_QUANTUM = 1e-37f;        // keeps the scale of an all-zero image finite

// Shared memory has native atomic addition for integers, but only a retry loop for floats. So the
// sums are in fixed point, scaled to the largest pixel of the block. They are laid out as (sample,
// real or imaginary, bank). A window holds `window_samples` + 1; a longer span takes several passes.
template <bool ONE_WINDOW>
__device__ inline void scatter_pixel_block(const TravelTable& table, const BlockWork& work, const float2* images,
                                           float2* traces, int n_images, int n_samples, int window_samples,
                                           float peak_weight, int* sums) {
    const int lane = threadIdx.x % 32;
    const int warp = threadIdx.x / 32;
    const int n_warps = blockDim.x / 32;
    const int image_xor = lane / 16;  // the upper half of a warp visits the two images in reverse
    const int n_sums = 64 * (min(window_samples, work.span_samples) + 1);
    int* peaks = sums + 64 * (window_samples + 1);
    auto load_pixel = [&](int image_slot, int pixel) {
        const int image = work.first_image + (image_slot ^ image_xor);
        return image < n_images ? images[work.get_pixel_offset(table, image, pixel)] : float2{0, 0};
    };
    if (threadIdx.x < 2) peaks[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll
    for (int image_slot = 0; image_slot < 2; ++image_slot) {
        int peak = 0;  // positive floats order like their bits, and the bits of a NaN are greatest
        for (int pixel = work.first_pixel + threadIdx.x; pixel < work.end_pixel; pixel += blockDim.x) {
            const float2 value = load_pixel(image_slot, pixel);
            peak = max(peak, __float_as_int(fabsf(value.x) + fabsf(value.y)) & 0x7fffffff);
        }
        atomicMax(peaks + (image_slot ^ image_xor), peak);
    }
    __syncthreads();
    const int headroom_terms = max(work.end_pixel - work.first_pixel, MIN_HEADROOM_TERMS);
    const float quantum_per_peak = peak_weight * peak_weight * headroom_terms / FIXED_POINT_LIMIT;
    const float quantum[2] = {__int_as_float(peaks[image_xor]) * quantum_per_peak + MIN_QUANTUM,
                              __int_as_float(peaks[image_xor ^ 1]) * quantum_per_peak + MIN_QUANTUM};
    const float scale[2] = {1 / quantum[0], 1 / quantum[1]};

    for (int window_offset = 0; window_offset < work.span_samples; window_offset += window_samples) {
        for (int index = threadIdx.x; index < n_sums; index += blockDim.x) sums[index] = 0;
        __syncthreads();
        for (int pixel = work.first_pixel + threadIdx.x; pixel < work.end_pixel; pixel += blockDim.x) {
            const GroupPaths tx(table, work.tx_offset + pixel, work.tx_min_delay, lane / 4);
            const GroupPaths rx(table, work.rx_offset + pixel, work.rx_min_delay, lane);
            float2 value[2];
#pragma unroll
            for (int image_slot = 0; image_slot < 2; ++image_slot) {
                value[image_slot] = load_pixel(image_slot, pixel);
                value[image_slot].x *= scale[image_slot];
                value[image_slot].y *= scale[image_slot];
            }
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const float2 tx_value[2] = {multiply_complex(value[0], tx.weight[i]),
                                            multiply_complex(value[1], tx.weight[i])};
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    const int delay = tx.delay[i] + rx.delay[j];
                    const int sample = (delay >> FRACTION_BITS) - (ONE_WINDOW ? 0 : window_offset);
                    if (!ONE_WINDOW && (sample < 0 || sample >= window_samples)) continue;
                    const float late_weight = get_delay_fraction(delay);
                    const float early_weight = 1 - late_weight;
#pragma unroll
                    for (int image_slot = 0; image_slot < 2; ++image_slot) {
                        const float2 echo = multiply_complex(tx_value[image_slot], rx.weight[j]);
                        int* sum = sums + 64 * sample + ((16 * image_slot + 4 * i + j) ^ lane);
                        atomicAdd(sum, round_product(echo.x, early_weight));
                        atomicAdd(sum + 32, round_product(echo.y, early_weight));
                        atomicAdd(sum + 64, round_product(echo.x, late_weight));
                        atomicAdd(sum + 96, round_product(echo.y, late_weight));
                    }
                }
            }
        }
        __syncthreads();
        for (int index = warp; 64 * index < n_sums; index += n_warps) {
            const int sample = work.window_start + window_offset + index;
            const int real = sums[64 * index + lane];
            const int imag = sums[64 * index + 32 + lane];
            if (work.trace >= 0 && sample >= 0 && sample < n_samples && (real | imag))
                add_complex_atomic(traces + work.trace * n_samples + sample, {real * quantum[0], imag * quantum[0]});
        }
        __syncthreads();
    }
}

// The adjoint of scatter_pixel_block. `window` is shared memory, laid out as (sample, bank).
template <bool ONE_WINDOW>
__device__ inline void sum_pixel_block(const TravelTable& table, const BlockWork& work, float2* images,
                                       const float2* traces, int n_images, int n_samples, int window_samples,
                                       float2* window) {
    const int lane = threadIdx.x % 32;
    const int warp = threadIdx.x / 32;
    const int n_warps = blockDim.x / 32;
    for (int window_offset = 0; window_offset < work.span_samples; window_offset += window_samples) {
        for (int index = warp; index <= min(window_samples, work.span_samples); index += n_warps) {
            const int sample = work.window_start + window_offset + index;
            const bool is_in_bounds = work.trace >= 0 && sample >= 0 && sample < n_samples;
            window[32 * index + lane] = is_in_bounds ? traces[work.trace * n_samples + sample] : float2{0, 0};
        }
        __syncthreads();
        for (int pixel = work.first_pixel + threadIdx.x; pixel < work.end_pixel; pixel += blockDim.x) {
            const GroupPaths tx(table, work.tx_offset + pixel, work.tx_min_delay, lane / 4);
            const GroupPaths rx(table, work.rx_offset + pixel, work.rx_min_delay, lane);
            float2 total[2] = {};
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                float2 rx_sum[2] = {};
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    const int delay = tx.delay[i] + rx.delay[j];
                    const int sample = (delay >> FRACTION_BITS) - (ONE_WINDOW ? 0 : window_offset);
                    if (!ONE_WINDOW && (sample < 0 || sample >= window_samples)) continue;
                    const float late_weight = get_delay_fraction(delay);
                    const float early_weight = 1 - late_weight;
#pragma unroll
                    for (int image_slot = 0; image_slot < 2; ++image_slot) {
                        const float2* taps = window + 32 * sample + ((16 * image_slot + 4 * i + j) ^ lane);
                        const float2 early = taps[0];
                        const float2 late = taps[32];
                        const float2 echo = {early.x * early_weight + late.x * late_weight,
                                             early.y * early_weight + late.y * late_weight};
                        add_conjugate_product(rx_sum[image_slot], echo, rx.weight[j]);
                    }
                }
                add_conjugate_product(total[0], rx_sum[0], tx.weight[i]);
                add_conjugate_product(total[1], rx_sum[1], tx.weight[i]);
            }
            swap_if(lane / 16, total[0], total[1]);
#pragma unroll
            for (int image_slot = 0; image_slot < 2; ++image_slot) {
                const int image = work.first_image + image_slot;
                if (image < n_images)
                    add_complex_atomic(images + work.get_pixel_offset(table, image, pixel), total[image_slot]);
            }
        }
        __syncthreads();
    }
}

// Both kernels add to their output. The grid is (pair of groups, patch and pixel block, pair of images).
extern "C" __global__ void __launch_bounds__(256, 3)
scatter(const int4* delay, const int4* block_delay_ranges, const float4* weight, const float2* images, float2* traces,
        int n_groups, int n_pixels, int n_pixel_blocks, int n_elements, int first_sample, int n_images, int n_samples,
        int window_samples, float peak_weight) {
    extern __shared__ double2 shared_memory[];
    const TravelTable table = {
        delay, block_delay_ranges, weight, n_groups, n_pixels, n_pixel_blocks, n_elements, first_sample};
    const BlockWork work(table, n_images);
    int* sums = (int*)shared_memory;
    if (work.span_samples <= window_samples)
        scatter_pixel_block<true>(table, work, images, traces, n_images, n_samples, window_samples, peak_weight, sums);
    else
        scatter_pixel_block<false>(table, work, images, traces, n_images, n_samples, window_samples, peak_weight, sums);
}

extern "C" __global__ void __launch_bounds__(256, 2)
delay_and_sum(const int4* delay, const int4* block_delay_ranges, const float4* weight, float2* images,
              const float2* traces, int n_groups, int n_pixels, int n_pixel_blocks, int n_elements, int first_sample,
              int n_images, int n_samples, int window_samples) {
    extern __shared__ double2 shared_memory[];
    const TravelTable table = {
        delay, block_delay_ranges, weight, n_groups, n_pixels, n_pixel_blocks, n_elements, first_sample};
    const BlockWork work(table, n_images);
    float2* window = (float2*)shared_memory;
    if (work.span_samples <= window_samples)
        sum_pixel_block<true>(table, work, images, traces, n_images, n_samples, window_samples, window);
    else
        sum_pixel_block<false>(table, work, images, traces, n_images, n_samples, window_samples, window);
}
