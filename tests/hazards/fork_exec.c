// Children that exit, or run another program, while their parent has unsent events.
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

int main(void) {
    nvtxMarkA("before");
    nvtxRangePushA("across");
    nvtxRangeId_t range = nvtxRangeStartA("handle");
    for (int way = 0; way < 3; way++) {
        // The raw call runs no fork handlers.
        if ((way == 2 ? syscall(SYS_fork) : fork()) == 0) {
            nvtxRangePop();
            nvtxRangeEnd(range);
            if (way == 1) execlp("sh", "sh", "-c", "exit 11", NULL);
            exit(10 + way);
        }
        int status;
        wait(&status);
        fprintf(stderr, "%d ", WEXITSTATUS(status));
    }
    nvtxRangeEnd(range);
    nvtxRangePop();
    return 0;
}
