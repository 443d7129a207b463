/* Gives PyTorch's SCOPES a callback that does nothing, which is the least that any tool can cost.
 * With TIMED it reads the time-stamp counter, which is the least for one that gives times. */
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    void **(*start)(void **, const void *);
    void (*end)(const void *, void *);
    double probability;
    bool scopes[10], needs[3];
} Callback;

uint64_t add_callback(Callback) __asm__("_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE");

static void **start(void **result, const void *function) {
    if (TIMED) __builtin_ia32_rdtsc();
    return *result = 0, result;
}

static void end(const void *function, void *context) {
    if (TIMED) __builtin_ia32_rdtsc();
}

__attribute__((constructor)) static void add(void) { add_callback((Callback){start, end, 1, {SCOPES}, {0}}); }
