// More threads than a small ring has chunks record once and then stay.
#include <nvtx3/nvToolsExt.h>
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

static sem_t recorded;

static void *idle(void *unused) {
    nvtxRangePushA("idle");
    nvtxRangePop();
    sem_post(&recorded);
    return pause(), NULL;
}

int main(void) {
    sem_init(&recorded, 0, 0);
    for (int at = 0; at < 300; at++) pthread_create(&(pthread_t){0}, NULL, idle, NULL), sem_wait(&recorded);
    for (int at = 0; at < 20000; at++) {
        nvtxMarkA("busy");
        if (at % 20 == 0) usleep(1000);
    }
    return 0;
}
