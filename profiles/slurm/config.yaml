# Each rule states its own memory, CPUs, run time and GPU; docs/clusters.md lists them.
executor: slurm
jobs: 16
# The most CPUs that one job asks for. Only verifying, auditing and calibrating take them all.
cores: 8
# Small rules run beside Snakemake, usually on a login node.
local-cores: 2
# A network file system can be slow to show one node what another wrote.
latency-wait: 60
# Unlike sacct, squeue needs no accounting database.
slurm-status-command: squeue
slurm-init-seconds-before-status-checks: 5

default-resources:
  # Jobs write only under `results` and `store`. Snakemake would ask for scratch space as well.
  disk_mb: 0
  # slurm_account: my-project
  # slurm_partition: online  # `download` and `sample` need nodes that reach the checkpoint

# With `device: cuda` under `verify` and `calibration` in the config:
# set-resources:
#   verify:
#     slurm_partition: gpu
#   audit_part:
#     slurm_partition: gpu
#   audit_pruned:
#     slurm_partition: gpu
#   calibrate:
#     slurm_partition: gpu
