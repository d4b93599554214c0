#!/bin/bash
# Serves a SLURM cluster of two nodes until it is killed. Its files go into the folder $1.
# It must be process 1 of new network, mount, UTS and PID namespaces: see conftest.py.
#
# Each node has a host name and a network stack of its own, so that "localhost" on one node does
# not reach the other. A virtual cable joins them, and nothing else.
set -euo pipefail
[ $$ = 1 ] || { echo "This must run in namespaces of its own." >&2; exit 1; }
cd "$1"
export PATH=$PATH:/usr/sbin:/sbin SLURM_CONF=$PWD/slurm.conf
ulimit -c 0

printf '%s\n' '127.0.0.1 localhost' '10.77.0.1 node1' '10.77.0.2 node2' >hosts
mount --bind hosts /etc/hosts
mount -t tmpfs none /run
hostname node1

ip netns add node2
ip link add eth0 type veth peer name eth0 netns node2
for number in 1 2; do
  node=()
  [ $number = 1 ] || node=(-netns node2)
  ip "${node[@]}" address add 10.77.0.$number/24 dev eth0
  ip "${node[@]}" link set eth0 up
  ip "${node[@]}" link set lo up
done

cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=node1
NodeName=node[1-2] CPUs=4
PartitionName=all Nodes=ALL Default=YES
# Believe those figures, whatever this machine has.
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU

SlurmUser=root
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool-%n
SlurmdPidFile=$PWD/%n.pid
MailProg=/bin/true
# No cgroups, which are the machine's.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none

# As most sites have it: salloc's shell runs on the first node.
LaunchParameters=use_interactive_step
# Start a job at once, and a requeued one soon.
SchedulerParameters=sched_interval=1,batch_sched_delay=0
AuthInfo=socket=/run/munge.socket,cred_expire=5
KillWait=60
END

mkdir state spool-node1 spool-node2
(umask 077 && head -c 64 /dev/urandom >munge.key)
munged --force --key-file="$PWD/munge.key" --socket=/run/munge.socket --log-file="$PWD/munge.log" \
  --pid-file=/run/munge.pid --seed-file=/run/munge.seed
slurmctld -D &
slurmd -D &
nsenter --net=/run/netns/node2 unshare --uts sh -c 'hostname node2 && exec slurmd -D' &
wait
