"""A work-stealing parallel-for that runs inside compiled kernels, without the GIL.

Rationale
---------
Numba's `prange` is not used because its threading layers differ in fork safety and thread safety,
and a fit must work in a forked child and from concurrent threads. A plain Python thread pool is too
slow: waking a thread costs about 70 microseconds, as much as a small Lloyd step. So the pool
threads of threads.py spin in `run_worker_loop` for about a millisecond after each job. The
scheduler is written in LLVM IR because Numba exposes neither CPU atomics nor the address of the
kernel being compiled.

Protocol
--------
`job_state` is an int64 array that one calling thread shares with its workers. The caller publishes
a job and `n_worker_slots` in it, and a worker claims a slot by atomic decrement. The caller also
runs the job, then closes the unclaimed slots, and waits only for the workers that claimed one. A
job therefore completes even if no worker ever starts.

Memory ordering
---------------
- Publication: the caller resets the chunk counters, writes the job's fields, and stores
  `OPEN_SLOTS` last, with release ordering. A worker's acquire-release decrement of `OPEN_SLOTS`
  synchronizes with that store, so the worker sees the fields and the kernel's inputs. It reads the
  fields only after the decrement, so a delayed worker cannot run a stale job.
- Chunks: `N_CLAIMED` is incremented with relaxed (LLVM's "monotonic") ordering. It only assigns
  each chunk to one thread, and publishes no data.
- Closing: the caller exchanges `OPEN_SLOTS` with 0. A later decrement returns a value <= 0, which
  claims nothing. Such decrements can leave `OPEN_SLOTS` negative, so the caller clamps it.
- Completion: a worker increments `N_FINISHED` with release ordering, and the caller polls it with
  acquire ordering. The caller thus sees all outputs, and the context on its stack outlives every
  use.
- `IS_AWAKE` is a plain flag. A stale value only changes how many workers join a job.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .decorators import jit_inline, jit_kernel
from .numba_hooks import get_kernel_arguments
from .simd import align_pointer, offset_pointer
from .vector import I32, I64, Pointer, jit_intrinsic

# Indices into `job_state`. The first cache line holds the unclaimed slots, the finished workers,
# the job's entry function and its context, and the address of the system's yield function. Then
# each worker has a cache line with its awake flag and the number of chunks claimed from its
# partition of the range. The calling thread is worker 0.
OPEN_SLOTS, N_FINISHED, ENTRY_FUNCTION, CONTEXT, YIELD_FUNCTION = range(5)
IS_AWAKE = 8
N_CLAIMED = 9
CACHE_LINE_WORDS = 8

_MAX_SPIN_COUNT = 2000  # yields before a worker returns to the pool: about a millisecond
_ENTRY_TYPE = ir.FunctionType(ir.VoidType(), [I64, I64, I64])


class WorkRange(NamedTuple):
    """A kernel's first argument: the items `start:stop`, and the scratch row `thread_id`."""

    start: int
    stop: int
    thread_id: int = 0
    chunk_size: int = 0  # if not 0, `dispatch_parallel` splits the range into chunks of this size
    n_worker_slots: int = 0
    job_state: int = 0  # the address of the array


@jit_inline
def get_thread_scratch(scratch: Any, work_range: WorkRange) -> Pointer:
    """Return this thread's row of `ParallelFor.allocate_scratch`, aligned to a cache line."""
    return align_pointer(
        offset_pointer(scratch, work_range.thread_id * scratch.shape[1]), scratch.dtype
    )


def _emit_field_pointer(builder: Any, job_state: Any, index: int) -> Any:
    return builder.gep(builder.inttoptr(job_state, I64.as_pointer()), [I64(index)])


def _emit_counter_pointer(builder: Any, job_state: Any, worker_id: Any) -> Any:
    return builder.gep(
        _emit_field_pointer(builder, job_state, N_CLAIMED),
        [builder.mul(worker_id, I64(CACHE_LINE_WORDS))],
    )


def _emit_acquire_load(builder: Any, job_state: Any, index: int) -> Any:
    return builder.load_atomic(_emit_field_pointer(builder, job_state, index), "acquire", 8)


def _emit_yield(builder: Any, job_state: Any) -> None:
    function_type = ir.FunctionType(I32, []).as_pointer()
    builder.call(
        builder.inttoptr(_emit_acquire_load(builder, job_state, YIELD_FUNCTION), function_type), []
    )


def _emit_entry(function: Any, context_type: Any) -> Any:
    """Emit `entry(context, thread_id, worker_id)`, which calls `function` on unclaimed chunks.

    `context` points to the arguments of `function`. A worker starts with its own partition, which
    is still in its cache from the last job, and then steals chunks from the other partitions.
    """
    entry = ir.Function(function.module, _ENTRY_TYPE, f"{function.name}.entry")
    entry.linkage = "internal"
    builder = ir.IRBuilder(entry.append_basic_block())
    context, thread_id, worker_id = entry.args
    context = builder.inttoptr(context, context_type.as_pointer())
    status = [builder.alloca(arg.type.pointee) for arg in get_kernel_arguments(function)[0]]
    fields = (builder.gep(context, [I32(0), I32(i)]) for i in range(len(context_type.elements)))
    range_start, range_stop, _, chunk_size, n_worker_slots, job_state, *kernel_args = map(
        builder.load, fields
    )

    def emit_min(a: Any, b: Any) -> Any:
        return builder.select(builder.icmp_signed("<", a, b), a, b)

    n_partitions = builder.add(n_worker_slots, I64(1))
    items_per_round = builder.mul(n_partitions, chunk_size)
    chunks_per_partition = builder.sdiv(
        builder.add(builder.sub(range_stop, range_start), builder.sub(items_per_round, I64(1))),
        items_per_round,
    )
    with cgutils.for_range(builder, n_partitions) as loop:
        partition = builder.srem(builder.add(worker_id, loop.index), n_partitions)
        partition_start = builder.add(
            range_start, builder.mul(partition, builder.mul(chunks_per_partition, chunk_size))
        )
        partition_stop = emit_min(
            builder.add(partition_start, builder.mul(chunks_per_partition, chunk_size)), range_stop
        )
        claim_block, run_block, exit_block = (entry.append_basic_block() for _ in range(3))
        builder.branch(claim_block)
        builder.position_at_end(claim_block)
        chunk_index = builder.atomic_rmw(
            "add", _emit_counter_pointer(builder, job_state, partition), I64(1), "monotonic"
        )
        start = builder.add(partition_start, builder.mul(chunk_index, chunk_size))
        builder.cbranch(builder.icmp_signed("<", start, partition_stop), run_block, exit_block)
        builder.position_at_end(run_block)
        work_range = (
            start,
            emit_min(builder.add(start, chunk_size), partition_stop),
            thread_id,
            I64(0),
            I64(0),
            I64(0),
        )
        builder.call(function, [*status, *work_range, *kernel_args], attrs=["noinline"])
        builder.branch(claim_block)
        builder.position_at_end(exit_block)
    builder.ret_void()
    return entry


@jit_intrinsic
def dispatch_parallel(work_range: Any) -> Any:
    """Run the enclosing kernel on each chunk in parallel, or return false if given one chunk.

    A parallel kernel begins with `if dispatch_parallel(work_range): return`.
    """

    def emit(__: Any, builder: Any, value: Any) -> Any:
        *_, chunk_size, n_worker_slots, job_state = cgutils.unpack_tuple(
            builder, value, len(work_range)
        )
        is_unsplit = builder.icmp_signed("!=", chunk_size, I64(0))
        with builder.if_then(is_unsplit):
            arguments = get_kernel_arguments(builder.function)[1]
            packed = cgutils.make_anonymous_struct(builder, arguments)
            context = builder.ptrtoint(cgutils.alloca_once_value(builder, packed), I64)
            entry = _emit_entry(builder.function, packed.type)
            with cgutils.for_range(builder, builder.add(n_worker_slots, I64(1))) as partition:
                builder.store(I64(0), _emit_counter_pointer(builder, job_state, partition.index))
            job_fields = {
                N_FINISHED: I64(0),
                ENTRY_FUNCTION: builder.ptrtoint(entry, I64),
                CONTEXT: context,
            }
            # `OPEN_SLOTS` must be stored last: it publishes the job.
            for index, word in {**job_fields, OPEN_SLOTS: n_worker_slots}.items():
                builder.store_atomic(
                    word, _emit_field_pointer(builder, job_state, index), "release", 8
                )
            builder.call(entry, [context, I64(0), I64(0)])
            n_unclaimed = builder.atomic_rmw(
                "xchg", _emit_field_pointer(builder, job_state, OPEN_SLOTS), I64(0), "acq_rel"
            )
            n_unclaimed = builder.select(
                builder.icmp_signed(">", n_unclaimed, I64(0)), n_unclaimed, I64(0)
            )
            check_block, wait_block, exit_block = (builder.append_basic_block() for _ in range(3))
            builder.branch(check_block)
            builder.position_at_end(check_block)
            n_released = builder.add(
                _emit_acquire_load(builder, job_state, N_FINISHED), n_unclaimed
            )
            builder.cbranch(
                builder.icmp_signed("<", n_released, n_worker_slots), wait_block, exit_block
            )
            builder.position_at_end(wait_block)
            _emit_yield(builder, job_state)
            builder.branch(check_block)
            builder.position_at_end(exit_block)
        return is_unsplit

    return types.boolean, emit


@jit_intrinsic
def _try_claim_slot(job_state: Any, worker_id: Any) -> Any:
    """Try to join the job if a slot is open, else yield the core. Return whether one was open."""

    def emit(_: Any, builder: Any, address: Any, worker_index: Any) -> Any:
        has_open_slot = builder.icmp_signed(
            ">", _emit_acquire_load(builder, address, OPEN_SLOTS), I64(0)
        )
        with builder.if_else(has_open_slot) as (then, otherwise):
            with then:
                # The caller waits for each worker that reads a positive value, so the job is valid.
                thread_id = builder.atomic_rmw(
                    "sub", _emit_field_pointer(builder, address, OPEN_SLOTS), I64(1), "acq_rel"
                )
                with builder.if_then(builder.icmp_signed(">", thread_id, I64(0))):
                    entry = _emit_acquire_load(builder, address, ENTRY_FUNCTION)
                    entry = builder.inttoptr(entry, _ENTRY_TYPE.as_pointer())
                    builder.call(
                        entry,
                        [_emit_acquire_load(builder, address, CONTEXT), thread_id, worker_index],
                    )
                    builder.atomic_rmw(
                        "add", _emit_field_pointer(builder, address, N_FINISHED), I64(1), "release"
                    )
            with otherwise:
                _emit_yield(builder, address)
        return has_open_slot

    return types.boolean, emit


@jit_kernel
def run_worker_loop(job_state: Any, worker_id: int) -> None:
    """Run the jobs of `job_state` until no slot has been open for `_MAX_SPIN_COUNT` polls."""
    spin_count = 0
    while spin_count < _MAX_SPIN_COUNT:
        spin_count = 0 if _try_claim_slot(job_state.ctypes.data, worker_id) else spin_count + 1
    job_state[IS_AWAKE + CACHE_LINE_WORDS * worker_id] = 0
