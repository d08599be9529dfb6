"""Start an experiment on every host of a TPU pod or a Slurm job. softrl-jax must be installed on the hosts.

softrl launch tpu --name=my-pod --zone=us-east5-a -- zebra --config=mix_099 --workdir=gs://bucket/run
softrl launch slurm --nodes=2 --gpus_per_node=8 --sbatch=--time=4:00:00 -- instruct --config=soft_sverl

On a pod the job outlives the connection. The same command follows it again, and with --stop ends it.
"""

import shutil
import subprocess
import sys

from softrl_jax import cli
from softrl_jax.errors import UserError
from softrl_jax.runtime import launch


def main() -> None:
    parser = cli.parser(__doc__)
    clusters = parser.add_subparsers(dest="cluster", required=True)
    tpu = clusters.add_parser("tpu")
    slurm = clusters.add_parser("slurm")
    tpu.add_argument("--name", required=True)
    tpu.add_argument("--zone", required=True)
    tpu.add_argument("--project")
    tpu.add_argument("--stop", action="store_true", help="make this experiment save and end, if it is running")
    slurm.add_argument("--nodes", type=int, required=True)
    slurm.add_argument("--gpus_per_node", type=int, required=True)
    slurm.add_argument("--sbatch", action="append", default=[], help="one more flag for sbatch; may be repeated")
    for cluster in (tpu, slurm):
        cluster.add_argument("--program", default="softrl", help="the path of the softrl command on the hosts")
        cluster.add_argument("--dry_run", action="store_true", help="print the command instead of running it")
        cluster.add_argument("experiment", nargs="+", help="after --: zebra, instruct or sweep, and its flags")
    flags = parser.parse_args()
    if flags.cluster == "slurm":
        plan = launch.on_slurm(flags.experiment, flags.program, flags.nodes, flags.gpus_per_node, flags.sbatch)
    elif "gs://" not in " ".join(flags.experiment).partition("--workdir")[2]:
        raise UserError("a pod's workers share no disk, so the experiment needs --workdir=gs://...")
    else:
        plan = launch.on_tpu_pod(flags.experiment, flags.program, flags.name, flags.zone, flags.project, flags.stop)
    print(plan, flush=True)
    if not flags.dry_run:
        if not shutil.which(plan.command[0]):
            raise UserError(f"{plan.command[0]} is not installed here; run the printed command where it is")
        sys.exit(subprocess.run(plan.command, input=plan.script, text=True, check=False).returncode)


if __name__ == "__main__":
    cli.run(main)
