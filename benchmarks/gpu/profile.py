"""Where a GPU call spends its time. torch's profiler traces every kernel, CuPy's included."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import Any

_LISTED_KERNEL_COUNT = 6


def profile_kernels(run: Callable[[], Any], wall_seconds: float) -> str:
    """Call `run`, which takes `wall_seconds` without a profiler. Empty unless torch has CUDA."""
    if not find_spec("torch"):
        return ""
    import torch

    if not torch.cuda.is_available():
        return ""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    return summarize_kernels(((e.name, 1e-6 * e.device_time) for e in events), wall_seconds)


def summarize_kernels(launches: Iterable[tuple[str, float]], wall_seconds: float) -> str:
    """The host share is the part of `wall_seconds` in which no kernel or copy runs."""
    seconds: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for signature, duration in launches:
        name = re.split(r"[<(]", signature.removeprefix("void "))[0].split("::")[-1].strip()
        seconds[name] += duration
        counts[name] += 1
    host_share = max(0.0, 1 - seconds.total() / wall_seconds)
    listed = seconds.most_common(_LISTED_KERNEL_COUNT)
    parts = [f"{name} {1e3 * total:.3g} ({counts[name]})" for name, total in listed]
    if len(seconds) > len(listed):
        remainder = seconds.total() - sum(total for _, total in listed)
        launch_count = counts.total() - sum(counts[name] for name, _ in listed)
        parts.append(f"others {1e3 * remainder:.3g} ({launch_count})")
    return f"{host_share:.0%}; {', '.join(parts)}"
