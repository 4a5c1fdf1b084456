#!/usr/bin/env bash
# Runs a command beside a one-node Slurm, as root. On Debian it needs: slurmctld slurmd slurm-client munge iproute2.
# All of it lives in its own network, which has only loopback, and ends with the command.
set -euo pipefail
if [[ -z ${SLURM_TEST_FOLDER:-} ]]; then
  folder=$(mktemp -d)
  trap 'rm -rf "$folder"' EXIT
  SLURM_TEST_FOLDER=$folder unshare --net --uts --pid --fork --kill-child --mount-proc "$0" "$@"
  exit
fi

folder=$SLURM_TEST_FOLDER
ip link set lo up
ip address add 127.0.0.2/8 dev lo # with 127.0.0.1 alone, getaddrinfo takes IPv4 to be off
hostname localhost
mkdir "$folder/state" "$folder/spool"
export SLURM_CONF=$folder/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$folder/munge.socket,cred_expire=10
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdLogFile=$folder/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=test Nodes=localhost Default=YES
CONF
mungekey --create --keyfile="$folder/munge.key"
munged --force --key-file="$folder/munge.key" --socket="$folder/munge.socket" \
  --pid-file="$folder/munged.pid" --log-file="$folder/munged.log" --seed-file="$folder/munged.seed"
slurmctld
slurmd
timeout 60 bash -c 'until sinfo --noheader --format=%t | grep -qx idle; do sleep 0.5; done' || { tail "$folder"/*.log; exit 1; }
"$@"
