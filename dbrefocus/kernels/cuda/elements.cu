// Per-element delay-and-sum. A thread computes one element at one pixel.

extern "C" __global__ void sum_by_element(const int* delay, const float2* weight, const float2* traces, float2* out,
                                          int n_elements, int n_pixels, int n_samples, int first_sample) {
    const int pixel = blockIdx.x * blockDim.x + threadIdx.x;
    const int element = blockIdx.y;
    if (pixel >= n_pixels) return;
    auto get_table_index = [&](int index) { return ((long long)(index / 4) * n_pixels + pixel) * 4 + index % 4; };
    const int element_delay = delay[get_table_index(element)];
    float2 sum = {0, 0};
    for (int other_element = 0; other_element < n_elements; ++other_element) {
        const int tx = min(element, other_element);
        const int rx = max(element, other_element);
        const int pair_delay = element_delay + delay[get_table_index(other_element)];
        const float2* trace = traces + (long long)(tx * n_elements - tx * (tx + 1) / 2 + rx) * n_samples;
        const int sample = (pair_delay >> FRACTION_BITS) + first_sample;
        const float multiplicity = tx == rx ? 2 : 1;
        const float late_weight = multiplicity * get_delay_fraction(pair_delay);
        const float early_weight = multiplicity - late_weight;
        const float2 early = sample >= 0 && sample < n_samples ? trace[sample] : float2{0, 0};
        const float2 late = sample >= -1 && sample < n_samples - 1 ? trace[sample + 1] : float2{0, 0};
        const float2 echo = {early.x * early_weight + late.x * late_weight,
                             early.y * early_weight + late.y * late_weight};
        add_conjugate_product(sum, echo, weight[get_table_index(other_element)]);
    }
    float2 total = {0, 0};
    add_conjugate_product(total, sum, weight[get_table_index(element)]);
    out[(long long)element * n_pixels + pixel] = total;
}
