// Load for the agent's benchmarks. It prints its result and its peak memory in KiB.
#include <nvtx3/nvToolsExt.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static const char *const names[] = {"forward", "attention.softmax", "backward", "Optimizer.step#AdamW.step"};

static double now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static void record(long count) {
    for (long at = 0; at < count; at++) {
        nvtxRangePushA(names[at % 4]);
        nvtxRangePop();
    }
}

static int ascending(const void *one, const void *other) {
    return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

static double median(double *values, long count) {
    qsort(values, count, sizeof *values, ascending);
    return values[count / 2];
}

// Nanoseconds a span. The pauses let the ring drain, since a dropped span would cost less.
static double time_rounds(void (*work)(long), long rounds) {
    double *times = calloc(rounds, sizeof *times);
    work(1);
    for (long round = 0; round < rounds; round++) {
        double start = now_ns();
        work(10000);
        times[round] = (now_ns() - start) / 10000;
        usleep(40000);
    }
    return median(times, rounds);
}

// The floor: two readings of the counter and a 48-byte store, into as much memory as a ring has.
static void record_bare(long count) {
    static volatile unsigned long ring[(4 << 20) / 48][6];
    static unsigned long next;
    for (; count > 0; count--, next = (next + 1) % (sizeof ring / sizeof *ring)) {
        ring[next][0] = __builtin_ia32_rdtsc();
        ring[next][1] = ring[next][2] = ring[next][3] = ring[next][4] = count;
        ring[next][5] = __builtin_ia32_rdtsc();
    }
}

// Records 1,010 spans every millisecond, and gives the rate that it reached.
static double sustain(long milliseconds) {
    record(1);
    double start = now_ns();
    for (long tick = 0; tick < milliseconds; tick++) {
        long due = start + tick * 1e6;
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){due / 1000000000, due % 1000000000}, NULL);
        record(1010);
    }
    return milliseconds * 1010 / ((now_ns() - start) / 1e9);
}

// Nanoseconds to run a program that does nothing.
static double start_up(long rounds) {
    double *times = calloc(rounds, sizeof *times);
    for (long round = 0; round < rounds; round++) {
        pid_t child;
        double start = now_ns();
        if (posix_spawnp(&child, "true", NULL, NULL, (char *[]){"true", NULL}, environ)) exit(1);
        waitpid(child, NULL, 0);
        times[round] = now_ns() - start;
    }
    return median(times, rounds);
}

static long peak_kib(void) {
    FILE *status = fopen("/proc/self/status", "r");
    long kib = 0;
    for (char line[256]; fgets(line, sizeof line, status);) sscanf(line, "VmHWM: %ld", &kib);
    return kib;
}

int main(int count, char **words) {
    if (count != 3) return fputs("usage: spans cost|bare|sustain|start-up COUNT\n", stderr), 2;
    long size = atol(words[2]);
    double result = !strcmp(words[1], "cost")      ? time_rounds(record, size)
                    : !strcmp(words[1], "bare")    ? time_rounds(record_bare, size)
                    : !strcmp(words[1], "sustain") ? sustain(size)
                                                   : start_up(size);
    printf("%f %ld\n", result, peak_kib());
    return 0;
}
