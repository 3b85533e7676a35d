// Single-precision complex arithmetic. This file precedes the others in the translation unit.

__device__ inline float2 multiply_complex(float2 a, float2 b) {
    return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x};
}

// sum += value * weight
__device__ inline void add_product(float2& sum, float2 value, float2 weight) {
    sum.x = fmaf(value.x, weight.x, fmaf(-value.y, weight.y, sum.x));
    sum.y = fmaf(value.y, weight.x, fmaf(value.x, weight.y, sum.y));
}

// sum += value * conj(weight)
__device__ inline void add_conjugate_product(float2& sum, float2 value, float2 weight) {
    add_product(sum, value, {weight.x, -weight.y});
}

// *sum += value, atomically. `sum` must be in global memory.
__device__ inline void add_complex_atomic(float2* sum, float2 value) {
#if __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(sum), "f"(value.x), "f"(value.y) : "memory");
#else
    atomicAdd(&sum->x, value.x);
    atomicAdd(&sum->y, value.y);
#endif
}
