"""What a task asks for each of its workers, and how many of those a cluster has room for."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

MOST_THREADS_BESIDE_A_GPU = 16


class Needs(NamedTuple):
    gpu: bool = True  # if the cluster has any
    threads: int | None = None  # None: what suits a model on these nodes
    memory: int = 3 << 30  # bytes; it limits the workers that have no GPU


ONE_CORE = Needs(gpu=False, threads=1, memory=512 << 20)


class Hardware(NamedTuple):
    gpus: int  # one worker each; with none, the workers run on processors
    threads: int  # for each worker
    workers: int  # how many there is room for


def share_out(
    nodes: Sequence[Mapping[str, float]], needs: Needs, threads: int | None = None, per_gpu: int = 1
) -> Hardware:
    """`nodes` are Ray's accounts of their resources, and `threads` is the user's wish."""
    threads = needs.threads or threads
    if needs.gpu and (gpu_nodes := [node for node in nodes if node.get("GPU")]):
        cores_for_each = min(node["CPU"] // node["GPU"] for node in gpu_nodes)
        gpus = int(sum(node["GPU"] for node in gpu_nodes))
        per_gpu = int(max(1, min(per_gpu, cores_for_each)))
        threads = min(int(cores_for_each) // per_gpu, threads or MOST_THREADS_BESIDE_A_GPU)
        return Hardware(gpus, max(1, threads), gpus * per_gpu)
    most_cores = int(max(node["CPU"] for node in nodes))
    threads = min(threads or (1 if most_cores <= 4 else 4), most_cores)
    room = (min(node["CPU"] // threads, max(1, node["memory"] // needs.memory)) for node in nodes)
    return Hardware(0, threads, int(sum(room)))
