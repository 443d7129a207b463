// Workers inside one launched task. Two take a rank of their own; one only inherits the task's.
#include <nvtx3/nvToolsExt.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

int main(void) {
    const char *ranks[] = {"0", "1", NULL};
    for (int worker = 0; worker < 3; worker++) {
        if (fork() == 0) {
            if (ranks[worker]) setenv("RANK", ranks[worker], 1), setenv("LOCAL_RANK", ranks[worker], 1);
            nvtxMarkA(ranks[worker] ? ranks[worker] : "inherited");
            exit(0);
        }
    }
    while (wait(NULL) > 0) continue;
    return 0;
}
