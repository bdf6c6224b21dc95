import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "manifests/clusters/trainer.sbatch"
JOB = {"SLURM_CPUS_ON_NODE": "64", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "7", "SLURMD_NODENAME": "a"}


@pytest.mark.parametrize(
    ("asked", "on_node", "ranks"),
    [("2", "8", 2), ("a100:4", "8", 4), ("a100:2,h100:1", "8", 3), ("", "8", 8), ("", "", 1), ("0", "8", 1)],
)
def test_the_trainer_gets_a_rank_for_each_gpu_asked_for(tmp_path, asked, on_node, ranks):
    (tmp_path / "srun").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    gpus = {"SLURM_GPUS_PER_NODE": asked, "SLURM_GPUS_ON_NODE": on_node}
    environment = JOB | gpus | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    printed = subprocess.check_output(["bash", SCRIPT, "train"], env=environment, text=True)
    assert f" --nproc-per-node={ranks} " in printed
