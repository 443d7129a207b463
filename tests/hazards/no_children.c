// All that a program can see of its own state, after the agent has started and sent a batch.
#include <dirent.h>
#include <errno.h>
#include <nvtx3/nvToolsExt.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

int main(void) {
    errno = 42;
    nvtxInitialize(NULL);
    errno = 42;
    nvtxMarkA("started");
    printf("errno %d\n", errno);
    usleep(300000);

    int child = waitpid(-1, NULL, __WALL);
    printf("wait %d %s\n", child, errno == ECHILD ? "ECHILD" : "other");

    DIR *descriptors = opendir("/proc/self/fd");
    for (struct dirent *entry; (entry = readdir(descriptors));) printf("%s ", entry->d_name);

    sigset_t mask;
    sigprocmask(SIG_BLOCK, NULL, &mask);
    for (int number = 1; number < 32; number++) {
        struct sigaction action;
        sigaction(number, NULL, &action);
        printf("%d%d", action.sa_handler != SIG_DFL, sigismember(&mask, number));
    }

    // If a thread of the agent could take it, it would end the process.
    sigemptyset(&mask);
    sigaddset(&mask, SIGUSR1);
    sigprocmask(SIG_BLOCK, &mask, NULL);
    kill(getpid(), SIGUSR1);
    usleep(100000);
    printf("\nsignal %d, RANK %s\n", sigwaitinfo(&mask, NULL), getenv("RANK") ? "set" : "unset");
    return 0;
}
