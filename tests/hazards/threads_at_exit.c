// A thread that would crash if the process lingered after its exit handlers.
#include <nvtx3/nvToolsExt.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static volatile int destroyed;

static void destroy(void) {
    nvtxMarkA("exit handler");
    destroyed = 1;
}

static void *watch(void *unused) {
    while (!destroyed) usleep(1000);
    // An untraced process is gone long before this; one that waits for a stuck aggregator is not.
    sleep(1);
    abort();
}

static void *leave(void *unused) { exit(0); }

int main(int count, char **words) {
    pthread_t thread;
    int from_thread = !strcmp(words[1], "thread");
    // On the main thread the agent comes first even if it started earlier.
    if (from_thread) atexit(destroy);
    nvtxMarkA("main");
    if (!from_thread) atexit(destroy);
    pthread_create(&thread, NULL, watch, NULL);
    printf("result");
    if (from_thread) pthread_create(&thread, NULL, leave, NULL), pause();
    return 0;
}
