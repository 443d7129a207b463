import json
import sys

import pytest
from harness import GPUTRACE, ROOT, agent, eventually, finish

KUBERNETES = {"KUBERNETES_SERVICE_HOST": "set", "POD_NAMESPACE": "team"}


def identify(site, environment, *argv):
    return json.loads(site.gputrace("identify", "--json", "--", *argv, env=environment).stdout)


@pytest.mark.shared
def test_the_shared_cases(site):
    cases = json.loads((ROOT.parent / "shared" / "cases" / "ranks.json").read_text())
    assert cases
    found = {case["name"]: identify(site, case["env"], *case["argv"]) for case in cases}
    placed = {case["name"]: {key: found[case["name"]][key] for key in case["expect"]} for case in cases}
    assert placed == {case["name"]: case["expect"] for case in cases}


# In each, {r} is the rank, {j} tells two jobs apart, and what is not NAME=VALUE is the command line.
TORCHRUN = "RANK={r} LOCAL_RANK=0 WORLD_SIZE=4 GROUP_RANK={r} TORCHELASTIC_RESTART_COUNT={r}"
MASTER = "MASTER_ADDR=head{j} MASTER_PORT=29500"
LAUNCHERS = {
    "torchrun": ("torchrun", f"{TORCHRUN} TORCHELASTIC_RUN_ID=run{{j}} MASTER_ADDR=head"),
    "torchrun with no id": ("torchrun", f"{TORCHRUN} TORCHELASTIC_RUN_ID=none {MASTER}"),
    "torchrun under srun": (
        "torchrun",
        f"{TORCHRUN} TORCHELASTIC_RUN_ID=none SLURM_JOB_ID={{j}} SLURM_STEP_ID={{r}} SLURM_PROCID=0",
    ),
    "deepspeed": ("deepspeed", f"RANK={{r}} LOCAL_RANK=0 WORLD_SIZE=4 CROSS_RANK={{r}} {MASTER}"),
    "lightning": ("lightning", f"LOCAL_RANK={{r}} NODE_RANK=0 WORLD_SIZE=4 {MASTER}"),
    "srun": ("slurm", "SLURM_JOB_ID={j} SLURM_STEP_ID=0 SLURM_PROCID={r} SLURM_STEP_NUM_TASKS=4 SLURMD_NODENAME=n{r}"),
    "open mpi": ("openmpi", "OMPI_COMM_WORLD_RANK={r} OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=prterun-head-{j}@1"),
    "intel mpi": ("pmi", "PMI_RANK={r} PMI_SIZE=4 I_MPI_HYDRA_UUID=uuid{j}"),
    "mvapich": ("mvapich", "MV2_COMM_WORLD_RANK={r} MV2_COMM_WORLD_SIZE=4 MPIRUN_ID={j}"),
    "pmix": ("pmix", "PMIX_RANK={r} PMIX_NAMESPACE=space{j}"),
    "pals": ("pals", "PALS_RANKID={r} PALS_APID=apid{j}"),
    "pals under pbs": ("pals", "PALS_RANKID={r} PBS_JOBID={j}[1].head"),
    "flux": ("flux", "FLUX_TASK_RANK={r} FLUX_JOB_SIZE=4 FLUX_JOB_ID=ƒabc{j}"),
    "jsrun": ("jsrun", "JSM_NAMESPACE_RANK={r} JSM_NAMESPACE_SIZE=4 LSB_JOBID={j}"),
    "horovod": (
        "horovod",
        "HOROVOD_RANK={r} HOROVOD_SIZE=4 HOROVOD_GLOO_RENDEZVOUS_ADDR=head HOROVOD_GLOO_RENDEZVOUS_PORT={j}",
    ),
    "ray": ("ray", "RANK={r} LOCAL_RANK=0 WORLD_SIZE=4 NODE_RANK={r} RAY_JOB_ID=0{j}000000"),
    "paddle": ("paddle", "PADDLE_TRAINER_ID={r} PADDLE_TRAINERS_NUM=4 PADDLE_JOB_ID=default PADDLE_MASTER=head:{j}"),
    "msrun": ("msrun", "MS_ROLE=MS_WORKER MS_NODE_ID={r} MS_WORKER_NUM=4 MS_SCHED_HOST=head MS_SCHED_PORT={j}"),
    "rank table": ("rank_table", "RANK_ID={r} RANK_SIZE=4 RANK_TABLE_FILE=/tables/{j}.json"),
    "xllm": ("xllm", "xllm --node_rank {r} --nnodes=4 --master_node_addr=head:{j}"),
    "tensorflow": (
        "tf_config",
        'TF_CONFIG={{"cluster":{{"worker":["a:{j}","b:1","c:1","d:1"]}},"task":{{"type":"worker","index":{r}}}}}',
    ),
    "kubeflow": ("env", f"RANK={{r}} WORLD_SIZE=4 PET_NODE_RANK={{r}} {MASTER}"),
    # These number pods, so they give a job and no rank.
    "indexed job": (None, "JOB_COMPLETION_INDEX={r} HOSTNAME=train{j}-{r}"),
    "volcano": (None, "VC_TASK_INDEX={r} VC_WORKER_HOSTS=job{j}-worker-0.job{j},job{j}-worker-1.job{j}"),
    "leader worker set": (None, "LWS_WORKER_INDEX={r} LWS_LEADER_ADDRESS=serve-{j}.serve.team"),
    "sagemaker": (None, "SM_CURRENT_HOST_RANK={r} TRAINING_JOB_NAME=train{j}"),
    "jax": (None, "JAX_COORDINATOR_ADDRESS=head:{j}"),
}


def on_own_host(site, description, rank, job, parent=("sh", "-c", '"$@"; true', "sh")):
    """Under a parent of its own, and as a pod, whose host name comes from a variable."""
    words = description.format(r=rank, j=job).split()
    variables = dict(word.split("=", 1) for word in words if word[0].isupper())
    environment = {**KUBERNETES, "HOSTNAME": f"host{rank}", **variables}
    argv = [word for word in words if not word[0].isupper()] or ["python", "train.py"]
    return json.loads(site.call(*parent, GPUTRACE, "identify", "--json", "--", *argv, env=environment).stdout)


@pytest.mark.parametrize(("source", "description"), LAUNCHERS.values(), ids=LAUNCHERS)
def test_ranks_on_different_hosts_agree_on_a_job_and_two_jobs_differ(site, source, description):
    first, second, other = (on_own_host(site, description, rank, job) for rank, job in [(0, 1), (3, 1), (0, 2)])
    assert first["host"] != second["host"]
    assert first["job"] == second["job"] != other["job"]
    assert first["job"].startswith("team.")
    assert (second["source"], second["rank"]) == (source, 3 if source else None)


def under_script(site, name, *flags):
    path = site.folder / name
    path.write_text('while [ "$1" != -- ]; do shift; done; shift; "$@"; true')
    return ("sh", path, *flags, "--")


def test_mpich_ranks_agree_through_their_proxies(site):
    def job(rank, port):
        proxy = under_script(site, "hydra_pmi_proxy", "--control-port", f"head:{port}", "--proxy-id", str(rank))
        return on_own_host(site, "PMI_RANK={r} PMI_SIZE=4", rank, 0, proxy)["job"]

    assert job(0, 40001) == job(3, 40001) != job(0, 40002)


def test_xllm_flags_are_read_from_an_ancestor(site):
    server = under_script(site, "xllm", "--node_rank=2", "--nnodes", "4", "--master_node_addr=head:1")
    found = on_own_host(site, "worker", 0, 0, server)
    assert (found["rank"], found["world_size"], found["source"]) == (2, 4, "xllm")


def test_a_launcher_and_a_batch_script_have_no_rank(site):
    task = {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0}
    assert identify(site, task, "python", "train.py")["rank"] is None
    assert identify(site, {**task, "SLURM_STEP_ID": 0}, "python", "-m", "flux")["rank"] == 0
    assert identify(site, {**task, "SLURM_STEP_ID": 0}, "python", "train.py")["rank"] == 0
    assert identify(site, {**task, "SLURM_STEP_ID": 0}, "python", "-m", "torch.distributed.run")["rank"] is None


def test_the_text_form_and_bad_overrides(site):
    result = site.gputrace("identify", env={"RANK": 2, "GPUTRACE_RANK": "two", "GPUTRACE_JOB": "../x"})
    assert (
        dict(line.split(maxsplit=1) for line in result.stdout.splitlines()).items()
        >= {
            "rank": "2",
            "world_size": "unknown",
        }.items()
    )
    assert [line.split()[1][:12] for line in result.stderr.splitlines()] == ["GPUTRACE_JOB", "GPUTRACE_RAN"]


def test_labels_and_names_are_kept_and_secrets_are_not(site, script):
    environment = {
        **KUBERNETES,
        "HOSTNAME": "train-0",
        "NODE_NAME": "gpu07",
        "USER": "trainer",
        "GPUTRACE_LABELS": 'team=vision,note="quoted"',
        "CUDA_VISIBLE_DEVICES": "3",
        "HF_TOKEN": "s3cr3t",
    }
    site.run(script, "range", "x", "say", "--api-key=s3cr3t", env=environment)
    assert site.query("SELECT pod, namespace, node, user, role FROM processes") == [
        ("train-0", "team", "gpu07", "trainer", None)
    ]
    assert json.loads(site.value("SELECT labels FROM processes")) == {"team": "vision", "note": '"quoted"'}
    assert json.loads(site.value("SELECT environment FROM processes"))["CUDA_VISIBLE_DEVICES"] == "3"
    assert "s3cr3t" not in repr(site.query("SELECT * FROM processes"))


def test_rows_wait_for_a_rank_that_arrives_late(site, script):
    late = ["setenv", "RANK=3", "setenv", "SLURM_JOB_ID=9", "sleep", 300, "range", "after", "pause", 0]
    environment = agent(site.serve().port, rank=None, GPUTRACE_JOB=None)
    process = site.start(script, "range", "before", "sleep", 2500, *late, env=environment)
    raw = f"SELECT name, rank, job FROM '{site.store}/ranges/**/*.parquet' ORDER BY start_ns"
    eventually(lambda: site.query(raw) == [("before", 3, "slurm-9"), ("after", 3, "slurm-9")])
    finish(process, stdin="\n")


def test_views_give_early_rows_the_latest_rank(site, script):
    process = site.start(script, "range", "x", "pause", 0, "setenv", "GPUTRACE_RANK=5", env=agent(site.serve().port, 1))
    eventually(lambda: site.query("SELECT rank FROM ranges") == [(1,)])
    finish(process, stdin="\n")
    assert site.query("SELECT rank FROM ranges") == site.query("SELECT rank FROM processes") == [(5,)]


def test_a_program_that_a_rank_starts_is_its_helper(site, script):
    program = f"import nvtx, subprocess; nvtx.mark('rank'); subprocess.run([{str(script)!r}, 'range', 'child'])"
    site.run(sys.executable, "-c", program, env={"RANK": 1, "LOCAL_RANK": 1})
    assert site.query(
        "SELECT r.name, r.rank, role, r.attempt FROM ranges r JOIN processes USING (process) ORDER BY ALL"
    ) == [
        ("child", None, "helper", 0),
        ("rank", 1, "rank", 0),
    ]


def test_only_the_chosen_ranks_record(site, script):
    port = site.serve().port
    for rank in range(4):
        site.call(script, "range", "x", env=agent(port, rank, GPUTRACE_RANKS="0,2-2"))
    late = agent(port, None, GPUTRACE_RANKS="0")
    site.call(script, "range", "x", "setenv", "RANK=7", env=late)
    assert site.query("SELECT rank FROM processes ORDER BY ALL") == [(0,), (2,)]
    assert site.leftovers() == []
