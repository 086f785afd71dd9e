// Runs a CUDA kernel on the host. The threads of a block are coroutines, each of which runs alone from one
// __syncthreads to the next, in an order that keeps reversing: a missing barrier gives wrong values.
#include <ucontext.h>

#include <cmath>
#include <cstddef>
#include <cstdlib>
#include <typeinfo>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

struct Index {
    unsigned x, y, z;
};
static Index threadIdx, blockIdx, blockDim, gridDim;

namespace shim {
const int most_threads = 1024, stack_bytes = 1 << 15;
static ucontext_t scheduler, threads[most_threads];
static char stacks[most_threads][stack_bytes];
static int running, barrier;  // the line at which the running thread stopped; 0 at its end
static void **arguments;

template <class... A, std::size_t... I> void call(void (*kernel)(A...), std::index_sequence<I...>) {
    kernel(*static_cast<A *>(arguments[I])...);
}
template <class... A> void call(void (*kernel)(A...)) {
    call(kernel, std::index_sequence_for<A...>());
    barrier = 0;
}
template <class... A> int count(void (*)(A...)) { return sizeof...(A); }
template <class... A> const char *type(void (*)(A...), int i) {
    const char *names[] = {typeid(A).name()...};
    return names[i];
}

inline void wait(int line) {
    barrier = line;
    swapcontext(&threads[running], &scheduler);
}

inline bool run_block(void (*body)(), bool reversed) {
    const int n = blockDim.x * blockDim.y * blockDim.z;
    for (int i = 0; i < n; ++i) {
        getcontext(&threads[i]);
        threads[i].uc_stack.ss_sp = stacks[i];
        threads[i].uc_stack.ss_size = stack_bytes;
        threads[i].uc_link = &scheduler;
        makecontext(&threads[i], body, 0);
    }
    for (int first = -1; first; reversed = !reversed)
        for (int i = 0; i < n; ++i) {
            const unsigned t = running = reversed ? n - 1 - i : i;
            threadIdx = {t % blockDim.x, t / blockDim.x % blockDim.y, t / blockDim.x / blockDim.y};
            swapcontext(&scheduler, &threads[t]);
            if (i && barrier != first) return false;
            first = barrier;
        }
    return true;
}

inline int launch(void (*body)(), const Index *sizes, void **values) {
    gridDim = sizes[0], blockDim = sizes[1], arguments = values;
    for (unsigned b = gridDim.x * gridDim.y * gridDim.z; b--;) {
        blockIdx = {b % gridDim.x, b / gridDim.x % gridDim.y, b / gridDim.x / gridDim.y};
        if (!run_block(body, b % 2)) return 1;
    }
    return 0;
}
}  // namespace shim

#define __syncthreads() shim::wait(__LINE__)

inline double atomicAdd(double *address, double value) { return std::exchange(*address, *address + value); }

// A float under CuPy's -ftz=true: a denormal counts as zero, except in the instructions that are named below.
struct Flushed {
    float exact;
    Flushed() = default;
    Flushed(float value) : exact(value) {}
    operator double() const { return std::fpclassify(exact) == FP_SUBNORMAL ? 0 : exact; }
};
#define float Flushed

#define ROUNDED(name, op)                                                    \
    inline Flushed name(Flushed a, Flushed b) { return a.exact op b.exact; } \
    inline double name(double a, double b) { return a op b; }
ROUNDED(add, +)
ROUNDED(sub, -)
ROUNDED(mul, *)
inline double widened(Flushed a) { return a.exact; }
inline double widened(double a) { return a; }

#define EXPORT(kernel)                                                           \
    extern "C" int parameters() { return shim::count(kernel); }                  \
    extern "C" const char *parameter(int i) { return shim::type(kernel, i); }    \
    extern "C" int launch(const Index *sizes, void **values) {                   \
        return shim::launch([] { shim::call(kernel); }, sizes, values);          \
    }
