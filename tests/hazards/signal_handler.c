// Records from a signal handler that keeps interrupting the recording thread.
#include <nvtx3/nvToolsExt.h>
#include <signal.h>
#include <stdio.h>
#include <sys/time.h>

static volatile long handled;

static void handle(int number) {
    nvtxRangePushA("handler");
    nvtxRangePop();
    handled++;
}

int main(void) {
    nvtxMarkA("started");
    signal(SIGALRM, handle);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 50}, {0, 50}}, NULL);
    for (int round = 0; round < 50000; round++) nvtxRangePushA("loop"), nvtxRangePop();
    signal(SIGALRM, SIG_IGN);
    printf("%ld\n", handled);
    return 0;
}
