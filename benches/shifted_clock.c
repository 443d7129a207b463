// Preloaded, it moves the wall clock by SHIFT_SECONDS, so that an hour closes at a chosen moment of a run.

#include <dlfcn.h>
#include <time.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    static _Thread_local int (*real)(clockid_t, struct timespec *);
    if (!real) real = dlsym(RTLD_NEXT, "clock_gettime");
    int result = real(clock, time);
    if (result == 0 && clock == CLOCK_REALTIME) time->tv_sec += SHIFT_SECONDS;
    return result;
}
