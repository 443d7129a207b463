// Loads the agent late, closes it again, and records from threads with the smallest stack there is.
#include <dlfcn.h>
#include <limits.h>
#include <nvtx3/nvToolsExt.h>
#include <pthread.h>
#include <stdio.h>

static void *record(void *unused) {
    nvtxMarkA("small stack");
    return NULL;
}

int main(int count, char **words) {
    void *agent = dlopen(words[1], RTLD_NOW);
    if (!agent) return puts(dlerror()), 1;
    dlclose(agent);
    nvtxInitialize(NULL);

    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, PTHREAD_STACK_MIN);
    // More threads than the ring has chunks.
    for (int round = 0; round < 1000; round++) {
        pthread_t thread;
        if (pthread_create(&thread, &small, record, NULL)) return 2;
        pthread_join(thread, NULL);
        if (round % 20 == 0) nanosleep(&(struct timespec){.tv_nsec = 10000000}, NULL);
    }
    return 0;
}
