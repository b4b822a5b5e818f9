"""What a Dask cluster adds to each chunk, and from that how many threads one client can keep busy.

The client and the scheduler run in this process, and the one worker in another. So this process's CPU time is the
part of a study that no number of workers shortens. One worker gets the shortest tasks, so the number of threads
derived here is a cautious one.
"""

import argparse
import math
import time
from typing import Any

from distributed import Client, LocalCluster, get_task_stream

import c2st_jax as cj
from bench.timing import hardware, print_table, timed

CHUNK = 32
STUDIES = [("ks", 1, 100), ("hotelling", 10, 200), ("me", 10, 200), ("c2st_nn", 10, 200)]
EFFICIENCY = 0.8


def measure(client: Client, method: str, d: int, n: int, seconds: float) -> dict[str, Any]:
    def study(chunks: int, **where: Any) -> cj.Study:
        problem = cj.problems.MeanShift(d, 0.2)
        return cj.power(problem, method, n=n, trials=chunks * CHUNK, chunk_size=CHUNK, rng=0, progress=False, **where)

    study(1, workers=1)
    study(1, executor=client)  # both have compiled now
    chunks = max(math.ceil(seconds / (timed(study, 4, workers=1)[0] / 4)), 4)
    local_seconds, local = timed(study, chunks, workers=1)
    start_seconds = timed(study, 1, executor=client)[0] - local_seconds / chunks

    before = time.process_time()
    time.sleep(seconds / 4)
    idle_share = (time.process_time() - before) / (seconds / 4)  # heartbeats, which do not grow with the tasks
    with get_task_stream(client) as stream:
        before = time.process_time()
        cluster_seconds, remote = timed(study, chunks, executor=client)
        serial_seconds = max(time.process_time() - before - idle_share * cluster_seconds, 1e-6)
    if local.pvalues.tobytes() != remote.pvalues.tobytes():
        raise RuntimeError(f"The cluster's p-values for {method} differ from the local ones.")
    tasks = sum("run_chunks" in str(task["key"]) for task in stream.data)
    return {
        "Test": f"{method}, n = {n}, d = {d}",
        "ms a chunk": 1e3 * local_seconds / chunks,
        "ms added a chunk": 1e3 * (cluster_seconds - start_seconds - local_seconds) / chunks,
        "ms to start": 1e3 * start_seconds,
        "Chunks a task": chunks / tasks,
        "Serial ms a task": 1e3 * serial_seconds / tasks,
        "Serial ms a chunk": 1e3 * serial_seconds / chunks,
        # T threads finish a chunk every (work / T) seconds, and the client needs (serial) seconds for each.
        f"Threads at {EFFICIENCY:.0%} client load": int(EFFICIENCY * local_seconds / serial_seconds),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="the length of each timed study (default: 10)")
    parser.add_argument("--methods", nargs="+", default=[name for name, *_ in STUDIES])
    arguments = parser.parse_args()
    loopback = {"host": "127.0.0.1", "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, dashboard_address=None, **loopback) as cluster,
        Client(cluster) as client,
    ):
        rows = [measure(client, *study, arguments.seconds) for study in STUDIES if study[0] in arguments.methods]
    print(hardware(), end="\n\n")
    print_table(rows)
