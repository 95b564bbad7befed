"""Measures the time of a first load, and its peak memory against the size of the packed model.

    python benchmarks/load_memory.py ibm-granite/granite-3.1-1b-a400m-instruct --weights int4

The peak is the process's maximum resident set, which includes mapped checkpoint pages. The load
starts from an empty cache directory, so it covers calibration and kernel compilation as well as the
tokenizer. The libraries' share is the resident set once they are imported, plus the pages of their
code that are first touched during the load. Linux only.
"""

import argparse
import json
import os
import pickle
import resource
import tempfile
import time

import psutil

MEGABYTE = 1e6


def measure_library_code_bytes() -> int:
    return sum(region.rss for region in psutil.Process().memory_maps() if ".so" in region.path)


def count_array_bytes(weights: object) -> int:
    """Count every NumPy array that `weights` holds, inactive experts included."""
    buffers: list[pickle.PickleBuffer] = []
    pickle.dumps(weights, protocol=5, buffer_callback=buffers.append)
    return sum(memoryview(buffer).nbytes for buffer in buffers)


def measure_load(model_id: str, weights: str) -> dict[str, object]:
    # After FORERUN_CACHE is set. Forerun imports these lazily, and they belong to the baseline.
    from transformers import AutoTokenizer  # noqa: F401

    import forerun.models.loading  # noqa: F401
    from forerun import load

    import_bytes = psutil.Process().memory_info().rss
    initial_code_bytes = measure_library_code_bytes()
    start_time = time.perf_counter()
    model = load(model_id, weights=weights, draft=None, device="cpu").engine.model
    seconds = time.perf_counter() - start_time
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    code_bytes = measure_library_code_bytes() - initial_code_bytes
    packed_bytes = count_array_bytes(model.weights)
    load_bytes = peak_bytes - import_bytes - code_bytes
    return {
        "model": model_id,
        "weights": weights,
        "seconds": round(seconds),
        "peak_mb": round(peak_bytes / MEGABYTE),
        "imports_mb": round(import_bytes / MEGABYTE),
        "library_code_touched_mb": round(code_bytes / MEGABYTE),
        "peak_beyond_libraries_mb": round(load_bytes / MEGABYTE),
        "packed_mb": round(packed_bytes / MEGABYTE),
        "overhead": round(load_bytes / packed_bytes - 1, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--weights", default="int4")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["FORERUN_CACHE"] = cache_directory
        print(json.dumps(measure_load(arguments.model, arguments.weights)))


if __name__ == "__main__":
    main()
