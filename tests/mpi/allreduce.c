// Sums the ranks. With a file's name, it does so again and again until that file is there.
// The few declarations spare the tests each MPI's headers. OPEN_MPI picks whose they are.
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#ifdef OPEN_MPI
extern char ompi_mpi_comm_world[], ompi_mpi_int[], ompi_mpi_op_sum[];
typedef void *handle;
#define WORLD ompi_mpi_comm_world
#define INT ompi_mpi_int
#define SUM ompi_mpi_op_sum
#else
typedef int handle;
#define WORLD 0x44000000
#define INT 0x4c000405
#define SUM 0x58000003
#endif

int MPI_Init(int *, char ***), MPI_Finalize(void), MPI_Abort(handle, int);
int MPI_Comm_rank(handle, int *), MPI_Comm_size(handle, int *);
int MPI_Allreduce(const void *, void *, int, handle, handle, handle);

int main(int argc, char **argv) {
    int rank, size, sums[2] = {0, 0};
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    if (rank == 1 && getenv("ABORT_WITH")) MPI_Abort(WORLD, atoi(getenv("ABORT_WITH")));
    if (rank == 1 && getenv("EXIT_WITH")) _exit(atoi(getenv("EXIT_WITH")));
    while (!sums[1]) {
        int mine[2] = {rank, argc < 2 || !access(argv[1], F_OK)};
        MPI_Allreduce(mine, sums, 2, INT, SUM, WORLD);
        if (sums[0] != size * (size - 1) / 2) return 1;
        if (argc < 2) continue;
        if (!rank) {
            FILE *rounds = fopen("rounds", "a");
            fprintf(rounds, "%s\n", getenv("SLACKTIDE_ATTEMPT"));
            fclose(rounds);
        }
        usleep(100000);
    }
    printf("rank %d of %d on %s: %d\n", rank, size, getenv("SLACKTIDE_NODE"), sums[0]);
    return MPI_Finalize();
}
