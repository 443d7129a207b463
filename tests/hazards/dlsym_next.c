// A lookup with RTLD_NEXT must start after its real caller, every time, and match exact names only.
#include <dlfcn.h>
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>

#ifdef LAYER
int which(void) { return LAYER; }
int which_is_next(void) {
    int (*next)(void) = dlsym(RTLD_NEXT, "which");
    return next ? next() : 0;
}
#else
int which_is_next(void);

int main(void) {
    nvtxMarkA("started");
    for (int round = 0; round < 3; round++) printf("%d ", which_is_next());
    const char *absent[] = {"cuInit", "cuLaunchKernel", "cudnnCreate", "cuptiSubscribe", "nvtxRangePushA"};
    for (int at = 0; at < 5; at++) printf("%d", dlsym(RTLD_DEFAULT, absent[at]) != NULL);
    return 0;
}
#endif
