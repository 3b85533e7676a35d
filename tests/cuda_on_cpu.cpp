// Runs the CUDA source on the CPU: blocks sequentially, with one fibre for each CUDA thread. A fibre
// runs until its next barrier, so a missing barrier gives a wrong result deterministically.
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <vector>

struct float2 { float x, y; };
struct float4 { float x, y, z, w; };
struct double2 { double x, y; };
struct int4 { int x, y, z, w; };
struct Dim3 { int x, y, z; };
Dim3 threadIdx, blockIdx, blockDim, gridDim;
extern "C" { double2 shared_memory[1 << 14]; }
ucontext_t scheduler;
std::vector<ucontext_t> fibres;

using std::max, std::min;
#define __global__
#define __device__
#define __shared__
#define __launch_bounds__(...)
#define __int_as_float std::bit_cast<float>
#define __float_as_int std::bit_cast<int>
bool is_at_barrier;
void __syncthreads() {
    is_at_barrier = true;
    swapcontext(&fibres[threadIdx.x], &scheduler);
}
template <typename T> void atomicAdd(T* sum, T value) { *sum += value; }
void atomicMax(int* maximum, int value) { *maximum = max(*maximum, value); }
#include "kernels.cu"

std::function<void()> run_thread;

// Returns the number of bytes of shared memory that were written beyond `shared_bytes`.
template <typename... Argument>
int run_kernel(void (*kernel)(Argument...), const Dim3* grid, int n_threads, int shared_bytes, void** arguments) {
    run_thread = [&] {
        void** next_argument = arguments;
        std::apply(kernel, std::tuple<Argument...>{*static_cast<Argument*>(*next_argument++)...});
    };
    constexpr int STACK_BYTES = 1 << 15;
    static std::vector<char> stacks(1024 * STACK_BYTES);
    unsigned char* bytes = reinterpret_cast<unsigned char*>(shared_memory);
    fibres.resize(n_threads);
    gridDim = *grid;
    blockDim = {n_threads, 1, 1};
    std::memset(shared_memory, 0xff, sizeof shared_memory);
    for (int block = 0; block < grid->x * grid->y * grid->z; ++block) {
        blockIdx = {block % grid->x, block / grid->x % grid->y, block / grid->x / grid->y};
        if (!shared_bytes && reinterpret_cast<void*>(kernel) != reinterpret_cast<void*>(pseudoinverse)) {
            for (threadIdx.x = 0; threadIdx.x < n_threads; ++threadIdx.x) run_thread();  // no barriers
            continue;
        }
        std::memset(shared_memory, 0xff, shared_bytes);  // NaN, to detect uninitialised reads
        for (int thread = 0; thread < n_threads; ++thread) {
            getcontext(&fibres[thread]);
            fibres[thread].uc_stack = {&stacks[thread * STACK_BYTES], 0, STACK_BYTES};
            fibres[thread].uc_link = &scheduler;
            makecontext(&fibres[thread], [] { run_thread(); }, 0);
        }
        do {
            is_at_barrier = false;
            for (threadIdx.x = 0; threadIdx.x < n_threads; ++threadIdx.x) swapcontext(&scheduler, &fibres[threadIdx.x]);
        } while (is_at_barrier);
    }
    return std::count_if(bytes + shared_bytes, bytes + sizeof shared_memory, [](auto byte) { return byte != 0xff; });
}

#define DEFINE_LAUNCHER(name)                                                                           \
    extern "C" int launch_##name(const Dim3* grid, int n_threads, int shared_bytes, void** arguments) { \
        return run_kernel(name, grid, n_threads, shared_bytes, arguments);                              \
    }
DEFINE_LAUNCHER(pseudoinverse)
DEFINE_LAUNCHER(guidance)
DEFINE_LAUNCHER(smooth)
DEFINE_LAUNCHER(encode_transmits)
DEFINE_LAUNCHER(encode_transmits_adjoint)
DEFINE_LAUNCHER(compute_descent_products)
DEFINE_LAUNCHER(apply_descent_step)
DEFINE_LAUNCHER(gather_pixels)
DEFINE_LAUNCHER(gather_pixels_adjoint)
DEFINE_LAUNCHER(interpolate_to_elements)
DEFINE_LAUNCHER(interpolate_to_elements_adjoint)
DEFINE_LAUNCHER(scatter)
DEFINE_LAUNCHER(delay_and_sum)
DEFINE_LAUNCHER(sum_by_element)
