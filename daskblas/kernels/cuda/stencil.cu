// Several steps of a stencil in one launch. `stencil.py` prepares the arguments, and defines
// REAL (float or double), CELLS (of a region) and THREADS (of a block).
//
// A block loads a region into shared memory: its core, and a rim as deep as the steps reach. It steps there,
// on less of the rim each time, and stores the core. A cell's value comes from the same operations in the
// same order as in `stencil_loops.py`, so neither the blocking nor the back end changes a bit.

typedef REAL real;
typedef long long index_t;

#ifdef __CUDACC__  // without CUDA, whatever runs this source supplies these four
// Plain operators would be fused into multiply-adds, and CuPy has them flush tiny floats to zero.
#define ROUNDED(name)                                                           \
    __device__ __forceinline__ float name(float a, float b) {                   \
        float c;                                                                \
        asm(#name ".rn.f32 %0, %1, %2;" : "=f"(c) : "f"(a), "f"(b));            \
        return c;                                                               \
    }                                                                           \
    __device__ __forceinline__ double name(double a, double b) {                \
        double c;                                                               \
        asm(#name ".rn.f64 %0, %1, %2;" : "=d"(c) : "d"(a), "d"(b));            \
        return c;                                                               \
    }
ROUNDED(add)
ROUNDED(sub)
ROUNDED(mul)

// A plain conversion would flush them too.
__device__ __forceinline__ double widened(float a) {
    double c;
    asm("cvt.f64.f32 %0, %1;" : "=d"(c) : "f"(a));
    return c;
}
__device__ __forceinline__ double widened(double a) { return a; }
#endif

// A row of the table `axes`. Positions count from the window's first cell.
enum { LENGTH, STRIDE, RADIUS, INNER_START, INNER_STOP, FROZEN, WRAPS, OWN_START, OWN_STOP, ORIGIN, GRID, CORE,
       START, STOP, FIELDS };

// An axis as one block sees it. Places count from the region's first cell, which is at position `corner`.
struct Axis {
    index_t corner, length, stride, origin, grid;
    int radius, side;              // `side` is the region's length
    int start, stop;               // the places that lie in the window
    int core_start, core_stop;
    int inner_start, inner_stop;   // between these, no tap crosses an end of the grid
    int own_start, own_stop;       // the core's part of the tile
    bool frozen, wraps;
};

__device__ __forceinline__ int clamped(index_t value, int low, int high) {
    return value < low ? low : value > high ? high : (int)value;
}

// Takes this axis's digit off the number of the block.
__device__ __forceinline__ Axis axis_of(const index_t *row, int steps, index_t &block) {
    Axis a;
    const index_t count = (row[STOP] - row[START] + row[CORE] - 1) / row[CORE];
    const index_t first = row[START] + block % count * row[CORE];
    block /= count;
    a.length = row[LENGTH], a.stride = row[STRIDE], a.origin = row[ORIGIN], a.grid = row[GRID];
    a.radius = (int)row[RADIUS], a.frozen = row[FROZEN] != 0, a.wraps = row[WRAPS] != 0;
    a.core_start = steps * a.radius;
    a.core_stop = a.core_start + clamped(row[STOP] - first, 0, (int)row[CORE]);
    a.corner = first - a.core_start;
    a.side = a.core_stop + a.core_start;
    a.start = a.wraps ? 0 : clamped(-a.corner, 0, a.side);
    a.stop = a.wraps ? a.side : clamped(a.length - a.corner, 0, a.side);
    a.inner_start = a.wraps ? 0 : clamped(row[INNER_START] - a.corner, 0, a.side);
    a.inner_stop = a.wraps ? a.side : clamped(row[INNER_STOP] - a.corner, 0, a.side);
    a.own_start = clamped(row[OWN_START] - a.corner, a.core_start, a.core_stop);
    a.own_stop = clamped(row[OWN_STOP] - a.corner, a.core_start, a.core_stop);
    return a;
}

__device__ __forceinline__ index_t modulo(index_t i, index_t n) { return (i % n + n) % n; }

// The axis's share of a cell's offset in the window.
__device__ __forceinline__ index_t offset(const Axis &a, int place) {
    const index_t position = a.corner + place;
    return a.stride * (position >= 0 && position < a.length ? position : modulo(position, a.length));
}

__device__ __forceinline__ bool is_inner(const Axis &a, int place) {
    return a.inner_start <= place && place < a.inner_stop;
}

__device__ __forceinline__ bool is_own(const Axis &a, int place) {
    return a.own_start <= place && place < a.own_stop;
}

// The place that a tap reads. Only a reflecting axis has cells that move and are not inner.
__device__ __forceinline__ int tapped(const Axis &a, int place, int by) {
    if (is_inner(a, place)) return place + by;
    const index_t cell = modulo(a.origin + a.corner + place + by, 2 * a.grid);
    return (int)((cell < a.grid ? cell : 2 * a.grid - 1 - cell) - a.origin - a.corner);
}

// The places within `depth` radii of the core.
__device__ __forceinline__ int low(const Axis &a, int depth) {
    return clamped(a.core_start - depth * a.radius, a.start, a.stop);
}
__device__ __forceinline__ int high(const Axis &a, int depth) {
    return clamped(a.core_stop + depth * a.radius, a.start, a.stop);
}

#define FOR_CELLS(depth)                                                                   \
    for (int z = low(Z, depth); z < high(Z, depth); ++z)                                   \
        for (int y = low(Y, depth) + threadIdx.y; y < high(Y, depth); y += blockDim.y)     \
            for (int x = low(X, depth) + threadIdx.x; x < high(X, depth); x += blockDim.x)
#define IN_REGION(z, y, x) (((z) * Y.side + (y)) * X.side + (x))
#define IN_WINDOW (offset(Z, z) + offset(Y, y) + offset(X, x))

// `source` and `fixed` are null where there are none. So are `before`, `new_before`, `boosts` and `squares`
// without acceleration; with it, the squared changes of the tile's own cells are added to 32 sums a step.
extern "C" __global__ void __launch_bounds__(THREADS) sweep(
    const real *now, const real *before, real *new_now, real *new_before, const real *source,
    const unsigned char *fixed, const index_t *axes, const int *taps, const real *weights, const real *boosts,
    double *squares, int tap_count, int is_mean, int steps, int is_damped, real source_factor, real omega,
    double scale) {
    __shared__ real regions[2][CELLS];
    __shared__ double sums[THREADS];

    index_t block = blockIdx.x;
    const Axis X = axis_of(axes + 2 * FIELDS, steps, block);
    const Axis Y = axis_of(axes + FIELDS, steps, block);
    const Axis Z = axis_of(axes, steps, block);
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;

    FOR_CELLS(steps) {
        regions[0][IN_REGION(z, y, x)] = now[IN_WINDOW];
        if (boosts) regions[1][IN_REGION(z, y, x)] = before[IN_WINDOW];
    }
    __syncthreads();

    for (int step = 0; step < steps; ++step) {
        const real *old = regions[step & 1];
        real *next = regions[~step & 1];
        double sum = 0;
        FOR_CELLS(steps - 1 - step) {
            const int here = IN_REGION(z, y, x);
            const bool inner_z = is_inner(Z, z), inner_y = is_inner(Y, y), inner_x = is_inner(X, x);
            const real kept = old[here];
            if ((Z.frozen && !inner_z) || (Y.frozen && !inner_y) || (X.frozen && !inner_x) ||
                (fixed && fixed[IN_WINDOW])) {
                next[here] = kept;
                continue;
            }
            real value = 0;
            for (int k = 0; k < tap_count; ++k) {
                const int *tap = taps + 3 * k;
                const real seen = old[inner_z && inner_y && inner_x
                                          ? here + IN_REGION(tap[0], tap[1], tap[2])
                                          : IN_REGION(tapped(Z, z, tap[0]), tapped(Y, y, tap[1]),
                                                      tapped(X, x, tap[2]))];
                const real term = is_mean ? seen : mul(weights[k], seen);
                value = k ? add(value, term) : term;
            }
            if (is_mean) value = mul(value, weights[0]);
            if (source) value = add(value, mul(source_factor, source[IN_WINDOW]));
            const real change = sub(value, kept);
            if (boosts) {
                const real earlier = next[here];
                value = add(earlier, mul(boosts[step], add(sub(kept, earlier), mul(omega, change))));
                const double scaled = scale * widened(change);
                if (is_own(Z, z) && is_own(Y, y) && is_own(X, x)) sum += scaled * scaled;
            } else if (is_damped) {
                value = add(kept, mul(omega, change));
            }
            next[here] = value;
        }
        if (boosts) sums[thread] = sum;
        __syncthreads();
        if (boosts) {
            if (thread < 32) {
                for (int other = thread + 32; other < THREADS; other += 32) sum += sums[other];
                atomicAdd(squares + 32 * step + thread, sum);
            }
            __syncthreads();
        }
    }

    FOR_CELLS(0) {
        new_now[IN_WINDOW] = regions[steps & 1][IN_REGION(z, y, x)];
        if (boosts) new_before[IN_WINDOW] = regions[~steps & 1][IN_REGION(z, y, x)];
    }
}
