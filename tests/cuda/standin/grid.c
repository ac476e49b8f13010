// Runs a kernel's grid on one host thread. Blocks run in shuffled order. From one barrier to the
// next, so do a block's warps, and from one shuffle to the next, a warp's threads.
#include <stdlib.h>
#include <ucontext.h>

enum { MOST_THREADS = 1024, WARP = 32, STACK_BYTES = 1 << 20 };
struct { unsigned x; } threadIdx, blockIdx;

typedef struct {
    void* context[5];
    void* waits_at;  // The address of a barrier or a shuffle, or null once the thread has ended.
    int is_started, is_shuffling;
    unsigned shuffle_count;
    double exchanged[2];
} Fiber;

static Fiber fibers[MOST_THREADS];
static char stacks[MOST_THREADS][STACK_BYTES];
static void* scheduler[5];
static void (*kernel)(void**);
static void** arguments;
unsigned order_seed;
static int is_poisoned;

// The sanitizer is loaded into a running Python, and it reports to the tests and goes on.
const char* __asan_default_options(void) {
    return "verify_asan_link_order=0:halt_on_error=0:detect_leaks=0:suppress_equal_pcs=1"
           ":symbolize=0:print_legend=0:allocator_may_return_null=1:handle_segv=0:redzone=256";
}

// Unlike swapcontext, these make no system call.
__attribute__((noinline)) static void jump(void** context) { __builtin_longjmp(context, 1); }

__attribute__((noinline)) static void suspend(void* address, int is_shuffling) {
    Fiber* fiber = &fibers[threadIdx.x];
    fiber->waits_at = address, fiber->is_shuffling = is_shuffling;
    if (!__builtin_setjmp(fiber->context)) jump(scheduler);
}

void __syncthreads(void) { suspend(__builtin_return_address(0), 0); }

double shuffle_xor(double value, unsigned distance) {
    unsigned slot = fibers[threadIdx.x].shuffle_count++ % 2;
    fibers[threadIdx.x].exchanged[slot] = value;
    suspend(__builtin_return_address(0), 1);
    return fibers[threadIdx.x ^ distance % WARP].exchanged[slot];
}

static void run_fiber(void) {
    for (;;) {
        fibers[threadIdx.x].shuffle_count = 0;
        kernel(arguments);
        suspend(0, 0);
    }
}

static void start_fiber(unsigned t) {
    static ucontext_t start;
    fibers[t].is_started = 1;
    getcontext(&start);
    start.uc_stack = (stack_t){.ss_sp = stacks[t], .ss_size = STACK_BYTES};
    makecontext(&start, run_fiber, 0);
    setcontext(&start);
}

__attribute__((noinline)) static void resume(unsigned t) {
    threadIdx.x = t;
    if (__builtin_setjmp(scheduler)) return;
    if (fibers[t].is_started) jump(fibers[t].context);
    start_fiber(t);
}

static void permute(unsigned* order, unsigned count) {
    for (unsigned i = 0; i < count; i++) {
        unsigned j = rand_r(&order_seed) % (i + 1);
        order[i] = order[j];
        order[j] = i;
    }
}

static int has_diverged(unsigned first, unsigned count) {
    for (unsigned t = first; t < first + count; t++)
        if (fibers[t].waits_at != fibers[first].waits_at) return 1;
    return 0;
}

// Returns 1 if the threads did not all come to the same barriers and shuffles.
static int run_block(unsigned threads) {
    unsigned warps[MOST_THREADS / WARP], lanes[WARP];
    do {
        permute(warps, threads / WARP);
        for (unsigned w = 0; w < threads / WARP; w++) {
            unsigned first = warps[w] * WARP;
            do {
                permute(lanes, WARP);
                for (unsigned lane = 0; lane < WARP; lane++) resume(first + lanes[lane]);
                if (has_diverged(first, WARP)) return 1;
            } while (fibers[first].is_shuffling);
        }
        if (has_diverged(0, threads)) return 1;
    } while (fibers[0].waits_at);
    return 0;
}

// Every bit of shared memory starts as one, which is NaN.
void poison_shared(volatile char* shared, unsigned size) {
    while (!is_poisoned && size) shared[--size] = -1;
    is_poisoned = 1;
}

int run_grid(void (*function)(void**), void** values, unsigned blocks, unsigned threads) {
    unsigned* order = calloc(blocks, sizeof *order);
    int diverged = 0;
    kernel = function, arguments = values;
    permute(order, blocks);
    for (unsigned b = 0; b < blocks && !diverged; b++) {
        blockIdx.x = order[b], is_poisoned = 0;
        diverged = run_block(threads);
    }
    for (unsigned t = 0; diverged && t < threads; t++) fibers[t].is_started = 0;
    free(order);
    return diverged;
}
