#!/usr/bin/env bash
# Start a one-node Slurm on loopback, run a command against it, and take it down again.
#
#     testbed/slurm.sh            # the workflow's Slurm tests
#     testbed/slurm.sh bash       # a shell in which sbatch works
#
# Needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2. It has its own
# network, mounts, host name and processes, so it cannot see or disturb a real cluster.
set -euo pipefail

if [[ $$ != 1 ]]; then
    for program in slurmctld slurmd sbatch munged ip unshare; do
        command -v "$program" >/dev/null || {
            echo "$program is missing. As root: apt install slurmctld slurmd slurm-client iproute2" >&2
            exit 1
        }
    done
    # When the first process of a namespace ends, the kernel ends the rest and drops its mounts.
    exec unshare --net --mount --uts --ipc --pid --mount-proc --kill-child bash "$0" "$@"
fi
[[ $(ip -oneline link show up) == "" ]] || {
    echo "This is process 1, but not in a new namespace. Start it from a shell." >&2
    exit 1
}

hostname localhost
ip link set lo up
# The resolver answers only once there is an address other than 127.0.0.1.
ip address add 127.0.0.2/8 dev lo

# Job steps look for slurm.conf at its default path, whatever SLURM_CONF says.
unset "${!SLURM_@}" "${!SBATCH_@}"
mount -t tmpfs -o mode=755 none /etc/slurm
mount -t tmpfs -o mode=755 none /run
mkdir -p /run/munge /run/slurm/{state,spool}

cat >/etc/slurm/slurm.conf <<EOF
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
SlurmctldPidFile=/run/slurm/slurmctld.pid
SlurmdPidFile=/run/slurm/slurmd.pid
SlurmctldLogFile=/run/slurm/slurmctld.log
SlurmdLogFile=/run/slurm/slurmd.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
# The node claims a server's size, so that the profile's requests fit as they are.
SlurmdParameters=config_overrides
NodeName=localhost CPUs=32 RealMemory=64000
PartitionName=main Nodes=localhost Default=YES
EOF

(umask 077 && head -c 128 /dev/urandom >/run/munge/key)
munged --force --key-file=/run/munge/key --log-file=/run/munge/log --seed-file=/run/munge/seed
slurmctld
slurmd

until [[ $(sinfo --noheader --format=%t) == idle ]]; do
    if ((SECONDS > 60)); then
        tail /run/slurm/*.log >&2
        exit 1
    fi
    sleep 0.5
done

if (($# == 0)); then
    cd "$(dirname "$0")/.."
    set -- .venv/bin/python -m pytest tests/workflow/test_slurm.py
fi
# Not exec: as process 1, this shell has to collect the daemons' orphans.
HOTSLICE_TEST_SLURM=1 "$@"
exit
