#!/bin/bash
# Starts a one-node Slurm on loopback, runs a command against it, and stops it again:
#
#     sudo apt-get install --no-install-recommends slurm-wlm munge
#     sudo tests/slurm.sh .venv/bin/python -m pytest tests/test_slurm.py
#
# It needs root. Its key, settings and state are in a temporary directory; /etc is not touched.
set -euo pipefail

host=$(hostname -s)
address=$(getent ahostsv4 "$(hostname)" | awk 'NR == 1 {print $1}')
if [[ $address != 127.* ]]; then # Slurm binds to the address of the host's name
    echo "error: $host resolves to $address, which is not a loopback address" >&2
    exit 2
fi

home=$(mktemp -d)
daemons=()
stop() {
    scancel --quiet --partition debug 2> /dev/null || true
    for _ in {1..60}; do
        [[ -z $(squeue --noheader 2> /dev/null) ]] && break
        sleep 1
    done
    kill "${daemons[@]}" 2> /dev/null || true
    wait
    rm -rf "$home"
}

chmod 755 "$home"
export SLURM_CONF=$home/slurm.conf PLAINRL_TEST_SLURM=1
cat > "$SLURM_CONF" << END
ClusterName=plainrl
SlurmctldHost=$host($address)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$home/munge.socket
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
SlurmctldLogFile=$home/slurmctld.log
SlurmdLogFile=$home/slurmd.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName=$host NodeAddr=$address CPUs=2 RealMemory=4000
PartitionName=debug Nodes=$host Default=YES MaxTime=1-0
END
trap stop EXIT

mungekey --create --keyfile "$home/munge.key"
munged --foreground --socket "$home/munge.socket" --key-file "$home/munge.key" \
    --pid-file "$home/munged.pid" --seed-file "$home/munged.seed" 2> "$home/munged.log" &
daemons+=($!)
sleep 1
for daemon in slurmctld slurmd; do
    $daemon -D 2> /dev/null &
    daemons+=($!)
done
for _ in {1..30}; do
    if [[ $(sinfo --noheader --format %t 2> /dev/null) == idle ]]; then
        "$@"
        exit
    fi
    sleep 1
done
tail "$home"/*.log >&2
exit 1
