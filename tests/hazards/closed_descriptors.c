// Closes every descriptor, reuses the numbers, and checks that nobody else writes to or closes them.
#include <fcntl.h>
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

int main(void) {
    int ends[2];
    char byte;
    pipe(ends);
    nvtxMarkA("before");
    // This would wait for ever if the agent's thread had kept a copy of the other end.
    alarm(20);
    close(ends[1]);
    read(ends[0], &byte, 1);

    usleep(200000);
    for (int number = 0; number < 1024; number++) close(number);
    for (int number = 0; number < 32; number++)
        if (open("victim", O_WRONLY | O_CREAT | O_APPEND, 0600) != number) return 1;
    nvtxMarkA("after");
    usleep(2500000);
    for (int number = 0; number < 32; number++) {
        struct stat found;
        if (fstat(number, &found) || found.st_size) return 2;
    }
    return 0;
}
