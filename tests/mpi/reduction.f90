! Reduces and gathers through the bindings `mpi` and `mpi_f08`. Rank 0 prints "passed".
subroutine check_f08(size)
  use mpi_f08
  implicit none
  integer :: size, total
  total = 1
  call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD)
  if (total /= size) error stop 'wrong sum through mpi_f08'
end subroutine

program reduction
  use mpi
  implicit none
  integer :: rank, size, code, i
  integer, allocatable :: ranks(:)
  double precision :: values(1000)
  call MPI_Init(code)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, code)
  call MPI_Comm_size(MPI_COMM_WORLD, size, code)
  values = rank
  call MPI_Allreduce(MPI_IN_PLACE, values, 1000, MPI_DOUBLE_PRECISION, MPI_MAX, MPI_COMM_WORLD, code)
  if (any(values /= size - 1)) error stop 'wrong maximum'
  allocate(ranks(size))
  call MPI_Allgather(rank, 1, MPI_INTEGER, ranks, 1, MPI_INTEGER, MPI_COMM_WORLD, code)
  if (any(ranks /= [(i, i = 0, size - 1)])) error stop 'wrong ranks'
  call check_f08(size)
  call MPI_Finalize(code)
  if (rank == 0) print '(a)', 'passed'
end program
