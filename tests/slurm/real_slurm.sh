#!/bin/bash
# Starts Debian's Slurm with its files in the folder $1, and runs the scripts $2 and $3 beside it:
# the first with one node, and the second with two.
# Run it as process 1 of new namespaces, so that it reaches nothing and leaves nothing behind.
set -eu
folder=$1
ip link set lo up
# Slurm resolves names with AI_ADDRCONFIG, which overlooks 127.0.0.1.
ip address add 127.0.0.2/8 dev lo
echo n1 >/proc/sys/kernel/hostname
mount -t tmpfs -o mode=755 none /run
mkdir -p /run/munge /run/mysqld "$folder"/{state,spool/n1,spool/n2,database}
echo '127.0.0.1 localhost n1 n2' >"$folder/hosts"
mount --bind "$folder/hosts" /etc/hosts

patiently() {
    until "$@" &>/dev/null; do
        ((SECONDS < 120)) || { tail "$folder"/*.log >&2; exit 1; }
        sleep 0.1
    done
}

export SLURM_CONF=$folder/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=slacktide
SlurmctldHost=n1(127.0.0.1)
SlurmUser=root
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool/%n
SlurmdPidFile=/run/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,kill_invalid_depend
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
NodeName=n1 NodeAddr=127.0.0.1 CPUs=8 RealMemory=4096
PartitionName=main Nodes=n1 Default=YES
END
install -m 600 /dev/stdin "$folder/slurmdbd.conf" <<END
DbdHost=n1
DbdAddr=127.0.0.1
SlurmUser=root
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
END

mungekey --create --keyfile /run/munge/key
munged --foreground --force --key-file /run/munge/key --seed-file /run/munge/seed \
    &>"$folder/munge.log" &
mariadbd --no-defaults --user=root --datadir="$folder/database" --bind-address=127.0.0.1 \
    --skip-grant-tables --innodb-log-file-size=8M --innodb-flush-method=nosync --debug-no-sync \
    &>"$folder/database.log" &
patiently munge --no-input
patiently mariadb --no-defaults --execute 'CREATE DATABASE slurm_acct_db'
slurmdbd -D &>"$folder/slurmdbd.log" &
patiently sacctmgr --immediate add cluster slacktide
idle() { [ "$(sinfo --noheader --format %t,%D)" = "idle,$1" ]; }
start() {
    slurmctld -D &>"$folder/slurmctld.log" &
    daemons=($!)
    for node; do
        slurmd -D -N "$node" &>"$folder/slurmd-$node.log" &
        daemons+=($!)
    done
    patiently idle $#
}
start n1
bash "$2"

kill "${daemons[@]}"
wait "${daemons[@]}" || :
SECONDS=0
sed -i '/^NodeName/{p;s/n1/n2/;s/$/ Port=6828/}; s/ Nodes=n1/&,n2/' "$SLURM_CONF"
start n1 n2
bash "$3"
