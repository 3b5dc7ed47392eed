# make figures CLUSTER=slurm. docs/clusters.md describes every key.

workers: 4 # tasks of each kind, which share out the jobs

sbatch: # any of its options, for all tasks
  time: "2:00:00"
  # account: my-project

setup: # shell lines that run first on the node
  # - module load cuda

cpu: # more options for timing CPUs, which always takes a whole node
  # partition: compute

# With this section, GPUs are timed too.
# gpu:
#   partition: gpu
#   gpus-per-node: 1
