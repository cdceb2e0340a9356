"""Print the resource usage of the hot CUDA kernels as a Markdown table. Needs no GPU.

NVRTC compiles each kernel with CuPy's options. Instruction counts also need nvdisasm, from a CUDA
toolkit or from `pip install nvidia-cuda-nvdisasm`.
"""

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from gpucluster.backend import kernel_source
from gpucluster.backend.packing import L2_EXPANDED_16BIT, L2_UNEXPANDED

# Limits per SM: warps, blocks, and KB of shared memory. Each has 65,536 registers.
SM_LIMITS = {
    75: (32, 16, 64),
    80: (64, 32, 164),
    86: (48, 16, 100),
    89: (48, 24, 100),
    90: (64, 32, 228),
    120: (48, 24, 100),
}


class KernelCase(NamedTuple):
    kernel: str
    rows: str
    constants: dict[str, object]
    threads: int
    shared: int = 0  # bytes of dynamic shared memory at launch
    loop_opcode: str = ""  # identifies the inner loop


_TENSOR_CORE = {"DISTANCE_OP": L2_EXPANDED_16BIT}
_CUDA_CORE = {"DISTANCE_OP": L2_UNEXPANDED}
_SUMS = {**_CUDA_CORE, "REAL": "float", "BLOCKED_SUMMATION": 0}
_TRAVERSAL_KERNELS = (
    "sum_weights_in_radius",
    "connect_core_points",
    "find_k_nearest",
    "compute_kth_rdists",
    "find_min_edges",
)
_WHOLE_ROW_TILE_BYTES = 49408  # the launcher halves it where two such blocks would not fit
CASES = [
    KernelCase("assign_rows", "d=3", _CUDA_CORE, 128, 3072, "FFMA"),
    KernelCase("assign_rows", "d=128", _TENSOR_CORE, 128, _WHOLE_ROW_TILE_BYTES, "HMMA"),
    KernelCase(
        "filter_candidates_dense", "d=128", _TENSOR_CORE, 128, _WHOLE_ROW_TILE_BYTES, "HMMA"
    ),
    KernelCase(
        "update_cluster_sums", "d=64, k=64", {"INPUT_DTYPE": 1, "USE_SHARED_SUMS": 1}, 256, 73728
    ),
    KernelCase("pack_rows", "d=128", {"INPUT_DTYPE": 1, "WORD_TYPE": "unsigned short"}, 256),
    KernelCase("compute_pairwise_distances", "d=32", _SUMS, 128, 27648, "FFMA"),
    KernelCase(
        "compute_pairwise_distances", "d=128", {**_SUMS, "BLOCKED_SUMMATION": 1}, 128, 27648, "FFMA"
    ),
    KernelCase("compute_minkowski_distances", "any", {}, 256),
    KernelCase("accumulate_cluster_distances", "d=32", _SUMS, 128, 44544, "FFMA"),
    KernelCase(
        "accumulate_cluster_distances",
        "d=128",
        {**_SUMS, "BLOCKED_SUMMATION": 1},
        128,
        44544,
        "FFMA",
    ),
    KernelCase("multiply_rbf_kernel", "d=32", {**_CUDA_CORE, "REAL": "float"}, 128, 27648),
    *(
        KernelCase(name, *variant)
        for name in (*_TRAVERSAL_KERNELS, "sum_values_in_radius", "find_ward_neighbors_tree")
        for variant in [
            ("d=3", {**_CUDA_CORE, "PROJECTED_DIMS": 3}, 64),
            ("d=32", {**_TENSOR_CORE, "PROJECTED_DIMS": 32}, 64),
        ]
    ),
    KernelCase("find_nearest_clusters_from_knn", "64 neighbors", {}, 32, 16384),
    KernelCase("run_nn_chain", "8,000 clusters", {}, 1024),
    KernelCase("multiply_sparse", "any", {}, 256),
    KernelCase("assign_sparse_rows", "any", {}, 256),
]


class ResourceUsage(NamedTuple):
    spill_bytes: int
    registers: int
    shared: int  # bytes of static shared memory


def compile_source(source: str, architecture: int) -> tuple[str, bytes]:
    """Return the compiler log and the cubin."""
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    cupy_options = "-ftz=true", "--device-as-default-execution-space"  # CuPy appends these
    options = *kernel_source.NVRTC_OPTIONS, *cupy_options, f"-arch=sm_{architecture}", "-Xptxas=-v"
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    log, code = (
        b" " * size(program)[1] for size in (nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetCUBINSize)
    )
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcGetCUBIN(program, code)
    nvrtc.nvrtcDestroyProgram(program)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(log.decode())
    return log.decode(), code


def parse_resource_usage(log: str) -> dict[str, ResourceUsage]:
    usages = {}
    for name, text in re.findall(r"entry function '(\w+)'(.*?Used [^\n]*)", log, re.DOTALL):
        units = "bytes spill stores", "registers", "bytes smem"
        numbers = [re.search(rf"(\d+) {unit}", text) for unit in units]
        usages[name] = ResourceUsage(*(int(number[1]) if number else 0 for number in numbers))
    return usages


def count_resident_warps(case: KernelCase, usage: ResourceUsage, architecture: int) -> int:
    max_warps, max_blocks, kilobytes = SM_LIMITS[architecture]
    warps = case.threads // 32
    registers = -(-usage.registers // 8) * 8
    by_registers = 4 * (16384 // (32 * registers))  # an SM has four register partitions
    is_halved = case.shared == _WHOLE_ROW_TILE_BYTES and kilobytes < 116
    shared = (
        case.shared // (2 if is_halved else 1) + usage.shared + (1024 if architecture >= 80 else 0)
    )
    by_shared = kilobytes * 1024 // max(128, -(-shared // 128) * 128)
    return warps * min(min(max_warps, by_registers) // warps, max_blocks, by_shared)


def disassemble_cubin(code: bytes) -> str:
    from cuda.pathfinder import find_nvidia_binary_utility

    if not (program := find_nvidia_binary_utility("nvdisasm")):
        return ""
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory) / "kernel.cubin").write_bytes(code)
        return subprocess.check_output([program, "-c", path], text=True)


def summarize_inner_loop(listing: str, kernel: str, loop_opcode: str) -> str:
    """Count the instructions of the loop with the highest fraction of `loop_opcode`."""
    section = listing.partition(f"\n.text.{kernel}:")[2].partition("\n.text.")[0]
    labels = {}
    opcodes = []
    loops = []
    for line in section.splitlines():
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.match(r"\s*/\*\w+\*/\s+(?:@\S+ )?(\w+)(?:.*(\.L_\w+))?", line):
            opcodes.append(instruction[1])
            if instruction[1] == "BRA" and instruction[2] in labels:
                loops.append(Counter(opcodes[labels[instruction[2]] :]))
    if not (loop_opcode and loops):
        return ""
    loop = max(loops, key=lambda counts: counts[loop_opcode] / counts.total())
    summary = ", ".join(
        f"{loop[name]} {name}" for name in (loop_opcode, "FADD", "LDS") if loop[name]
    )
    return f"{loop.total()}: {summary}"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sm", nargs="+", type=int, choices=SM_LIMITS, default=[86, 90])
    parser.add_argument("--kernel", nargs="+", choices=sorted({case.kernel for case in CASES}))
    options = parser.parse_args(arguments)
    builds = {}
    titles = [f"sm_{number}: registers, spill, warps" for number in options.sm]
    print("| Kernel | Rows |", " | ".join(titles), f"| Inner loop on sm_{options.sm[-1]} |")
    print("|---" * (len(titles) + 3) + "|")
    for case in CASES:
        if options.kernel and case.kernel not in options.kernel:
            continue
        source = kernel_source.inline_includes(
            kernel_source.get_kernel_files()[case.kernel], case.constants
        )
        cells = [f"`{case.kernel}`", case.rows]
        for number in options.sm:
            if (source, number) not in builds:
                builds[source, number] = compile_source(source, number)
            log, code = builds[source, number]
            usage = parse_resource_usage(log)[case.kernel]
            warps = count_resident_warps(case, usage, number)
            cells.append(f"{usage.registers}, {usage.spill_bytes} B, {warps}")
        cells.append(
            case.loop_opcode
            and summarize_inner_loop(disassemble_cubin(code), case.kernel, case.loop_opcode)
        )
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
