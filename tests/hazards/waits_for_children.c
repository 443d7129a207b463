// Every wait function gives what it would without the agent, also in a signal handler and when cancelled.
#include <errno.h>
#include <nvtx3/nvToolsExt.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static volatile sig_atomic_t in_handler;

static pid_t child_that_dies_by(int signal) {
    pid_t child = fork();
    if (child) return child;
    nvtxMarkA("child");
    if (signal) raise(signal);
    _exit(3);
}

static void reap(int signal) {
    int status;
    if (waitpid(-1, &status, WNOHANG) > 0) in_handler = signal + WTERMSIG(status);
}

static void *wait_for_ever(void *status) { return (void *)(long)wait(status); }

int main(void) {
    int status[4];
    siginfo_t info;
    struct rusage usage;
    errno = EDOM;
    child_that_dies_by(SIGKILL), wait(&status[0]);
    waitpid(child_that_dies_by(SIGTERM), &status[1], 0);
    child_that_dies_by(0), wait3(&status[2], 0, &usage);
    wait4(child_that_dies_by(SIGUSR1), &status[3], 0, &usage);
    waitid(P_PID, child_that_dies_by(SIGUSR2), &info, WEXITED);
    printf("%d %d %d %d %d %d\n", status[0], status[1], status[2], status[3], info.si_status, errno == EDOM);

    signal(SIGCHLD, reap);
    for (child_that_dies_by(SIGALRM); !in_handler;) usleep(1000);
    signal(SIGCHLD, SIG_DFL);

    pthread_t thread;
    void *result;
    pid_t sleeper = fork();
    if (!sleeper) pause();
    pthread_create(&thread, NULL, wait_for_ever, status);
    pthread_cancel(thread);
    pthread_join(thread, &result);
    kill(sleeper, SIGKILL);
    int reaped = waitpid(sleeper, NULL, 0) == sleeper, none_left = wait(NULL) < 0 && errno == ECHILD;
    printf("%d %d %d %d\n", in_handler, result == PTHREAD_CANCELED, reaped, none_left);
    return 0;
}
