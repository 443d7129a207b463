// Forks again and again while other threads record and register strings. Each child records too.
#include <nvtx3/nvToolsExt.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static atomic_int done;

static void *record(void *unused) {
    for (int round = 0; !done; round++) {
        char name[32];
        snprintf(name, sizeof name, "thread %d", round % 5000);
        nvtxDomainRegisterStringA(NULL, name);
        nvtxRangePushA(name);
        nvtxRangePop();
        if (round % 16 == 0) usleep(200);
    }
    return NULL;
}

int main(void) {
    // NVTX's own set-up spins in a child that is forked in the middle of it.
    nvtxInitialize(NULL);
    pthread_t threads[3];
    for (int at = 0; at < 3; at++) pthread_create(&threads[at], NULL, record, NULL);
    int failures = 0;
    for (int child = 0; child < 30; child++) {
        if (fork() == 0) {
            alarm(20);
            nvtxDomainRegisterStringA(NULL, "child");
            nvtxMarkA("child");
            child % 2 ? exit(0) : _exit(0);
        }
        int status;
        wait(&status);
        failures += status != 0;
    }
    done = 1;
    for (int at = 0; at < 3; at++) pthread_join(threads[at], NULL);
    printf("%d failures\n", failures);
    return 0;
}
