// Five steps of a real MPI job, with ranges named after the rank that MPI gives.
#include <mpi.h>
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>

int main(int count, char **words) {
    int rank, sum;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int step = 0; step < 5; step++) {
        char name[32];
        snprintf(name, sizeof name, "rank %d step %d", rank, step);
        nvtxRangePushA("gputrace.step");
        nvtxRangePushA(name);
        MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        nvtxRangePop();
        nvtxRangePop();
    }
    if (rank == 0) printf("%d\n", sum);
    return MPI_Finalize();
}
