"""Timing, peak memory and table rows for the benchmarks."""

import gc
import multiprocessing
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import psutil


@dataclass(frozen=True)
class Measured:
    result: Any
    seconds: float
    gigabytes: float
    """The peak of this process, and of its children if asked, above where it started. Memory that earlier work freed
    may be reused unseen, so run a part alone for its true peak."""


def measure(work, *, children=False, collect=True, device=None):
    """On a CUDA `device`, the memory is the device's."""
    if device is not None and device.type == "cuda":
        import torch

        torch.cuda.reset_peak_memory_stats(device)
        before, timed = torch.cuda.memory_allocated(device), measure(work)
        return replace(timed, gigabytes=(torch.cuda.max_memory_allocated(device) - before) / 1e9)
    process, done = psutil.Process(), threading.Event()
    if collect:
        gc.collect()
    start_bytes = peak = process.memory_info().rss

    def watch():
        nonlocal peak
        while not done.wait(0.05):
            try:
                peak = max(
                    peak, sum(each.memory_info().rss for each in [process, *(process.children() if children else [])])
                )
            except psutil.NoSuchProcess:
                continue

    watcher = threading.Thread(target=watch)
    watcher.start()
    start = time.perf_counter()
    try:
        result = work()
        seconds = time.perf_counter() - start
    finally:
        done.set()
        watcher.join()
    return Measured(result, seconds, (peak - start_bytes) / 1e9)


def row(*cells):
    print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def attack_and_options(words):
    """From words such as "logreg features=jl"."""
    name, *options = words.split()
    return name, dict(option.split("=") for option in options)


def figures(result):
    """An attack's AUC and TPR at 1% FPR, with their bounds."""
    from pandora_audit.gates.wording import AUC, SHARE

    return AUC.bounded(result.auc), SHARE.bounded(result.tpr(0.01))


def quieten():
    import transformers

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def alone(work, *arguments):
    """Returns the result of `work` from a process of its own, in which no earlier work has left memory behind."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), quieten) as pool:
        return pool.submit(work, *arguments).result()
