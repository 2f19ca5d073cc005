"""sbatch --begin and scontrol update, on a real cluster."""

from tests.slurm.shell import Shell


def test_a_job_that_begins_later_is_changed_and_then_runs_with_its_new_size(cluster, tmp_path):
    shell = Shell(cluster.start(n1=2), tmp_path)
    script = "echo $SLURM_CPUS_ON_NODE $SLURM_MEM_PER_NODE $SLACKTIDE_TIME_LIMIT"
    job = shell.sbatch('--begin=now+1hour -t 10 --max-memory=1G -o out --wrap "$1"', script)
    assert shell.out(f"squeue -h -j {job.id} -o %r") == "BeginTime\n"
    refusal = shell.run(f"scontrol update JobId={job.id} Account=x", status=1).stderr
    assert "cannot be updated" in refusal
    shell.run(f"scontrol update jobid={job.id} Name=better Partition=long TimeLimit+=5")
    shell.run(f"scontrol update JobId={job.id} NumCPUs=2 MinMemoryCPU=100 StartTime=now")
    end = job.wait()
    assert (end.state, end.name, end.queue) == ("succeeded", "better", "long")
    assert shell.read("out") == "2 200 900\n"
