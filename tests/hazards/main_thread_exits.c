// The process must end with its last thread, and still write its buffered output.
#include <nvtx3/nvToolsExt.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

static void *work(void *unused) {
    usleep(200000);
    nvtxMarkA("worker");
    printf("from the last thread");
    return NULL;
}

int main(int count, char **words) {
    pthread_t thread;
    if (count > 1) nvtxMarkA("main");
    pthread_create(&thread, NULL, work, NULL);
    pthread_exit(NULL);
}
