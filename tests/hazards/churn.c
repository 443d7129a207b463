// Threads start, record, fork and end with spans open, while a timer's signal records on top of them.
#include <nvtx3/nvToolsExt.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

enum { WAVES = 4, THREADS = 4, RANGES = 200 };
static pthread_key_t key;

static void record_late(void *unused) { nvtxMarkA("in a thread's destructor"); }
static void handle(int number) { nvtxMarkA("in a handler"); }

// Under Valgrind the agent may start later than a first event waits for. Until then a range has no id.
static void await_agent(void) {
    nvtxRangeId_t range;
    for (int tries = 0; !(range = nvtxRangeStartA("started")); tries++) {
        if (tries == 6000) fputs("the agent has not started in a minute\n", stderr), exit(2);
        usleep(10000);
    }
    nvtxRangeEnd(range);
}

static void *work(void *shared) {
    pthread_setspecific(key, &key);
    nvtxRangeEnd((nvtxRangeId_t)shared);
    for (int round = 0; round < RANGES; round++) {
        char *name;
        if (asprintf(&name, "work %*d", round * 3, round) < 0) abort();
        nvtxRangePushA(name);
        free(name);
        nvtxRangePop();
    }
    nvtxRangePushA("left open");
    return NULL;
}

int main(int count, char **words) {
    await_agent();
    // The test asks for this, to see that the checker would notice.
    if (count > 1) {
        char *volatile name = calloc(8, 1);
        free(name);
        nvtxMarkA(name);
    }
    pthread_key_create(&key, record_late);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = handle, .sa_flags = SA_RESTART}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 20000}}, NULL);
    int failures = 0;
    for (int wave = 0; wave < (count > 1 ? 0 : WAVES); wave++) {
        pthread_t threads[THREADS];
        for (int at = 0; at < THREADS; at++) pthread_create(&threads[at], NULL, work, (void *)nvtxRangeStartA("shared"));
        if (fork() == 0) await_agent(), nvtxMarkA("child"), exit(0);
        for (int at = 0; at < THREADS; at++) pthread_join(threads[at], NULL);
        int status;
        failures += wait(&status) < 0 || status;
    }
    signal(SIGALRM, SIG_IGN);
    printf("%d failures\n", failures);
    return 0;
}
