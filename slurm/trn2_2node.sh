#!/bin/bash
# hpcddp on 2 nodes: trn2.48xlarge, 64 ranks per node. Written by `hpcddp slurm`.
# Usage: sbatch [SBATCH OPTIONS] THIS_FILE [train | run | doctor | evaluate] [OPTIONS]
#SBATCH --job-name=hpcddp
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=64
#SBATCH --constraint=trn2.48xlarge
#SBATCH --exclusive
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -e
trap '' USR1 # until there is a job to pass it to

# A variable that is already set wins. MPI keeps to shared memory and TCP, and leaves EFA to Neuron.
export FI_PROVIDER="${FI_PROVIDER-efa}"
export FI_EFA_USE_DEVICE_RDMA="${FI_EFA_USE_DEVICE_RDMA-1}"
export FI_EFA_FORK_SAFE="${FI_EFA_FORK_SAFE-1}"
export NEURON_RT_EXEC_TIMEOUT="${NEURON_RT_EXEC_TIMEOUT-600}"
export OMPI_MCA_pml="${OMPI_MCA_pml-ob1}"
export OMPI_MCA_btl="${OMPI_MCA_btl-^openib,ofi,uct}"
PATH=$PATH:/opt/aws/neuron/bin
if ! command -v mpirun >/dev/null && command -v module >/dev/null; then module load openmpi; fi

# Slurm passes on the login node's limits, which are too low for many sockets and for RDMA.
ulimit -S -n hard || true
ulimit -S -l hard || true

# The active environment, or else a .venv in this folder or above this script's (Slurm runs a copy of it).
checkout=$(dirname "$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p' | head -n 1)")/..
usable='import hpcddp, importlib.util as u; raise SystemExit(not u.find_spec("torch"))'
for python in "$(command -v python3)" "$PWD/.venv/bin/python" "$checkout/.venv/bin/python" ""; do
    "$python" -c "$usable" 2>/dev/null && break
done
if [[ -z $python ]]; then
    echo "hpcddp: error: neither python3 on PATH nor a .venv in $PWD or $checkout can import hpcddp and torch" \
        "on $HOSTNAME. Activate an environment that has them and that the nodes can read, then submit again." >&2
    exit 2
fi
PATH=$(dirname "$python"):$PATH

# Options given to this script come last, so they win.
command=train
options=()
case ${1:-} in
    train | run | doctor | evaluate) command=$1; shift ;;
esac
defaults=(--backend neuron --out "runs/job-$SLURM_JOB_ID")
if [[ $command == train && ${SLURM_RESTART_COUNT:-0} -gt 0 ]]; then defaults+=(--resume); fi

# requeue starts the launcher, exits with hpcddp's own status, and requeues training that can go on.
cpus=${SRUN_CPUS_PER_TASK:-${SLURM_CPUS_PER_TASK:-$((SLURM_CPUS_ON_NODE / SLURM_NTASKS_PER_NODE))}}
launcher=(srun --mpi="${SLURM_MPI_TYPE:-pmix}" --cpus-per-task="$cpus" --cpu-bind="${SLURM_CPU_BIND:-none}"
    --kill-on-bad-exit=1)
exec "$python" -m hpcddp.integrations.requeue "$command" \
    "${launcher[@]}" "$python" -m hpcddp "$command" "${defaults[@]}" "${options[@]}" "$@"
