"""Time and memory of a generated pickle of CMU-MOSEI's unaligned shape: converting, opening and reading it.

Each step runs in a separate process. A clip's unpadded length follows MOSEI's mean length of 7.3 seconds, at
20 audio and 15 vision frames a second.
"""

import argparse
import os
import pickle
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil

from msa_search.data.dataset import SPLITS
from msa_search.data.source import open_source

MOSEI_SPLIT_SIZES = (16326, 1871, 4659)


def generate_pickle(path: Path, fraction: float) -> None:
    rng, content = np.random.default_rng(0), {}
    for split, size in zip(SPLITS, MOSEI_SPLIT_SIZES, strict=True):
        clip_count = round(fraction * size)
        columns = {
            "raw_text": np.array(["generated words"] * clip_count),
            "id": [f"generated-{split}-{row}" for row in range(clip_count)],
            "regression_labels": rng.uniform(-3, 3, clip_count),
            "text_bert": np.ones((clip_count, 3, 50), dtype=np.int64),
            "text": np.zeros((clip_count, 50, 768), dtype=np.float32),
        }
        seconds = rng.gamma(2.5, 7.3 / 2.5, clip_count)
        for name, width, rate in (("audio", 74, 20), ("vision", 35, 15)):
            frames, lengths = np.zeros((clip_count, 500, width)), np.ceil(seconds * rate).astype(int)
            columns[name], columns[f"{name}_lengths"] = frames, lengths
            for clip, length in zip(frames, lengths, strict=True):
                clip[:length] = rng.random((min(length, 500), width))
        content[split] = columns
    with path.open("wb") as file:
        pickler = pickle.Pickler(file, protocol=4)
        pickler.fast = True  # no memo, which would keep a second copy of every array
        pickler.dump(content)
        file.flush()
        os.fsync(file.fileno())
        # Evict it from the page cache, or a small file would be read from memory and a large one from disk.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_open(path: Path) -> tuple[float, int]:
    start_time = time.perf_counter()
    open_source(path, path.with_name("cache"))
    return time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure_epoch_memory(path: Path) -> tuple[int, int]:
    """The shared and private bytes that loading all training and validation batches adds to a worker's memory."""
    import torch

    from msa_search.data.batching.device_sequences import DeviceSequences
    from msa_search.data.batching.loader import Loader

    memory_before = psutil.Process().memory_info()
    splits = open_source(path, path.with_name("cache")).dataset.splits
    for split in (splits["train"], splits["valid"]):
        device = torch.device("cpu")
        tokens = DeviceSequences(np.ones(20 * len(split), dtype=np.int64), 20 * np.arange(len(split) + 1), device)
        features = {name: DeviceSequences(item.frames, item.offsets, device) for name, item in split.features.items()}
        loader = Loader(split, tokens, features)
        for sequences in split.features.values():
            sequences.compute_moments()
        for rows in loader.shuffle_indices(64, np.random.default_rng(0)):
            loader.load_batch(rows)
    memory_after = psutil.Process().memory_info()
    shared_bytes = memory_after.shared - memory_before.shared
    return shared_bytes, memory_after.rss - memory_before.rss - shared_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fractions", type=float, nargs="*", default=[0.1, 0.3, 1], help="of MOSEI's 22,856 clips")
    for fraction in parser.parse_args().fractions:
        with (
            tempfile.TemporaryDirectory() as directory,
            ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
        ):
            path = Path(directory, "unaligned_50.pkl")
            steps = [
                (generate_pickle, path, fraction),
                (measure_open, path),
                (measure_open, path),
                (measure_epoch_memory, path),
            ]
            _, (convert_seconds, peak_bytes), (open_seconds, _), (shared_bytes, private_bytes) = (
                pool.submit(*step).result() for step in steps
            )
            size = path.stat().st_size
        print(
            f"{size / 1e9:.2f} GB: converts in {convert_seconds:.1f} s "
            f"with a peak of {peak_bytes / size:.2f} x its size, "
            f"opens in {open_seconds:.2f} s; a worker holds {shared_bytes / 1e9:.2f} GB shared, "
            f"{private_bytes / 1e9:.2f} GB private"
        )


if __name__ == "__main__":
    main()
