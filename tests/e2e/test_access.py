"""Who may call what."""

import json
import queue
import signal
import threading

import grpc
import psutil
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import slacktide_rm.server  # noqa: F401  (loads the descriptors of every service)
from slacktide._host.home import load_credentials
from slacktide._rpc.invite import decode, redeem
from slacktide._version import __version__
from slacktide.api.v1 import agents_pb2, files_pb2, jobs_pb2, spec_pb2
from slacktide.api.v1.access_pb2 import ROLE_VIEWER
from slacktide.api.v1.agents_pb2_grpc import AgentsStub
from slacktide.api.v1.files_pb2_grpc import FilesStub
from slacktide.errors import AccessDenied, Refused
from tests.harness import eventually

ADMINS = {"admin"}
OWNERS = {"admin", "owner"}
SUBMITTERS = {"admin", "owner", "other"}
PEOPLE = {*SUBMITTERS, "viewer"}
ALL = {*PEOPLE, "node"}
# Stands for the id of a job of the user called owner.
JOB = object()
JOBS = [JOB]
# Stands for a task of that job.
CALLER = object()
HELLO = agents_pb2.Hello(name="guest")
SPEC = spec_pb2.JobSpec(stages=[spec_pb2.StageSpec(command=["true"], millicores=999_000)])

# Each RPC, who gets past the door, and a request that is harmless if they do.
TABLE = {
    "Access.Invite": (ADMINS, {"role": ROLE_VIEWER, "name": "guest"}),
    "Access.Login": ({"invite"}, {"node": "newcomer"}),
    "Access.Revoke": (ADMINS, {"name": "nobody"}),
    "Agents.Connect": ({"node"}, {"hello": HELLO}),
    "Cluster.Drain": (ADMINS, {"node": "none"}),
    "Cluster.ExplainNode": (PEOPLE, {"node": "n1"}),
    "Cluster.GetDemand": (ADMINS, {}),
    "Cluster.GetOverview": (PEOPLE, {}),
    "Cluster.GetUsage": (PEOPLE, {}),
    "Cluster.ListCapacityChanges": (PEOPLE, {}),
    "Cluster.ListNodes": (PEOPLE, {}),
    "Cluster.ListQueues": (PEOPLE, {}),
    "Cluster.Reload": (ADMINS, {}),
    "Cluster.RemoveNode": (ADMINS, {"node": "none"}),
    "Cluster.Undrain": (ADMINS, {"node": "n1"}),
    # These take a place that the server has signed, or an attempt: see test_exec.py.
    "Consoles.Accept": ({"node"}, {}),
    "Consoles.Attach": (SUBMITTERS, {}),
    "Consoles.LendToken": (set(), {}),
    "Consoles.Locate": (OWNERS, {"job": JOB}),
    "Dashboard.CreateLink": (PEOPLE, {}),
    # What a node may do with the attempts that it holds is in test_files_access.py.
    "Files.BeginUpload": (SUBMITTERS, {}),
    "Files.DeleteJob": (OWNERS, {"job": JOB}),
    "Files.Download": (OWNERS, {"job": JOB}),
    "Files.GetStorage": (SUBMITTERS, {}),
    "Files.ListBundles": (OWNERS, {"job": JOB}),
    "Files.Upload": (SUBMITTERS, {}),
    "Jobs.Cancel": (OWNERS, {"job": JOB, "filter": jobs_pb2.TaskFilter(tasks="99")}),
    "Jobs.CancelMany": (SUBMITTERS, {}),
    "Jobs.DryRun": (SUBMITTERS, {}),
    "Jobs.Explain": (PEOPLE, {"job": JOB}),
    "Jobs.Forecast": (PEOPLE, {"jobs": [1]}),
    "Jobs.GetJob": (PEOPLE, {"job": JOB}),
    "Jobs.GetJobs": (PEOPLE, {"jobs": [1]}),
    "Jobs.ListJobs": (PEOPLE, {}),
    "Jobs.ListTasks": (PEOPLE, {"job": JOB}),
    "Jobs.ReadLog": (OWNERS, {"job": JOB, "index": 1}),
    "Jobs.Requeue": (OWNERS, {"job": JOB, "filter": jobs_pb2.TaskFilter(tasks="99")}),
    "Jobs.Retry": (OWNERS, {"job": JOB}),
    "Jobs.SetHold": (OWNERS, {"job": JOB}),
    "Jobs.SetHoldMany": (OWNERS, {"jobs": JOBS}),
    "Jobs.SetPriority": (OWNERS, {"job": JOB, "priority": 3}),
    "Jobs.Signal": (OWNERS, {"job": JOB, "signal": "CONT"}),
    "Jobs.Submit": (SUBMITTERS, {"spec": SPEC}),
    "Jobs.SubmitMany": (SUBMITTERS, {"jobs": [{"spec": SPEC}]}),
    "Jobs.Update": (OWNERS, {"job": JOB, "time_limit_seconds": 86400}),
    "Jobs.WatchJob": (PEOPLE, {"job": JOB}),
    "Managers.Answer": (OWNERS, {"caller": CALLER}),
    # It takes only the token of a job's tasks: see test_managers.py.
    "Managers.Dial": (set(), {}),
    "Managers.Manage": (OWNERS, {"attach": JOB}),
    # Only with an attempt, a voucher or a ticket: see tests/store.
    "Store.BeginGet": (set(), {}),
    "Store.BeginPut": (set(), {}),
    "Store.EndPut": (set(), {}),
    # Only for an attempt that the node holds, and this one holds none.
    "Transfers.AskForRoom": (set(), {}),
    "Transfers.BeginPart": (SUBMITTERS, {}),
    "Transfers.Deliver": ({"node"}, {}),
    "Transfers.EndPart": (SUBMITTERS, {}),
    "Transfers.Fetch": (OWNERS, {"job": JOB}),
    "Health.Check": (ALL, {}),
    # In the standard's schema, but grpcio does not serve it.
    "Health.List": (set(), {}),
    "Health.Watch": (ALL, {}),
    "ServerReflection.ServerReflectionInfo": (ALL, {"list_services": ""}),
}


def token_in(home):
    return json.loads((home / "client.json").read_text())["token"]


@pytest.fixture(scope="module")
def methods(shared_cluster):
    """Every RPC that the server says it has."""
    with shared_cluster.channel() as channel:
        [listing] = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
            iter([reflection_pb2.ServerReflectionRequest(list_services="")])
        )
    pool = descriptor_pool.Default()
    services = [pool.FindServiceByName(s.name) for s in listing.list_services_response.service]
    return {f"{s.name}.{method.name}": method for s in services for method in s.methods}


@pytest.fixture(scope="module")
def tokens(shared_cluster):
    for name, role in (("owner", "user"), ("other", "user"), ("viewer", "viewer")):
        shared_cluster.login(name, "--role", role).close()
    invite = shared_cluster.cli("invite", "node").stdout
    return {
        "admin": token_in(shared_cluster.home),
        **{name: token_in(shared_cluster.folder / name) for name in ("owner", "other", "viewer")},
        "node": redeem(invite, node="guest").token,
        "invite": decode(invite).secret,
        "stranger": "0" * 40,
    }


@pytest.fixture(scope="module")
def owners_job(shared_cluster, tokens):
    owner = shared_cluster.folder / "owner"
    return int(shared_cluster.cli("submit", "--cores", 999, "--", "true", home=owner).stdout)


def first_answer(channel, method, request):
    """The status of a call, with a stream counted as OK once it has sent something."""
    path = f"/{method.containing_service.full_name}/{method.name}"
    outgoing = queue.SimpleQueue()
    outgoing.put(request.SerializeToString())
    if not method.client_streaming:
        outgoing.put(None)
    call = channel.stream_stream(path)(iter(outgoing.get, None), timeout=60)
    try:
        next(call)
    except grpc.RpcError as error:
        return error.code()
    finally:
        outgoing.put(None)
        call.cancel()
    return grpc.StatusCode.OK


def test_every_rpc_has_a_row(methods):
    assert methods.keys() == TABLE.keys()


@pytest.mark.parametrize("name", TABLE)
def test_each_role_may_call_what_the_table_says(shared_cluster, methods, tokens, owners_job, name):
    allowed, fields = TABLE[name]
    stand_ins = {id(JOB): owners_job, id(JOBS): [owners_job], id(CALLER): {"job": owners_job}}
    request = message_factory.GetMessageClass(methods[name].input_type)(
        **{field: stand_ins.get(id(value), value) for field, value in fields.items()}
    )
    codes = {}
    for role, token in tokens.items():
        with shared_cluster.channel(token) as channel:
            codes[role] = first_answer(channel, methods[name], request).name

    shut_out = ("UNAUTHENTICATED", "PERMISSION_DENIED", "UNIMPLEMENTED")
    assert {role for role, code in codes.items() if code not in shut_out} == allowed
    assert not {"INTERNAL", "UNKNOWN"} & set(codes.values())


def test_others_see_a_job_but_not_its_command_environment_or_failure(shared_cluster, tokens):
    job = shared_cluster.submit(["/secret/program", "secret-flag"], env={"KEY": "secret"}, name="x")
    assert job.wait().state == "failed"
    assert "secret" in shared_cluster.cli("status", job.id, "--json").stdout

    for user in ("other", "viewer"):
        home = shared_cluster.folder / user
        for command in (["jobs"], ["status", job.id], ["why", job.id]):
            shown = shared_cluster.cli(*command, "--json", home=home).stdout
            assert "failed" in shown
            assert "secret" not in shown
        assert shared_cluster.cli("logs", job.id, home=home, status=1).stdout == ""


def test_logs_of_another_users_job_are_refused_even_if_it_has_no_output(shared_cluster, owners_job):
    silent = shared_cluster.submit(["true"], array="1-2")
    assert silent.wait().state == "succeeded"

    for arguments in ([owners_job], [silent.id], [silent.id, "-f"]):
        home = shared_cluster.folder / "other"
        refusal = shared_cluster.cli("logs", *arguments, home=home, status=1).stderr
        assert f"job {arguments[0]} belongs to" in refusal
    assert shared_cluster.cli("logs", silent.id, "-f").stdout == ""


def test_login_suggests_a_command_that_needs_no_shared_directory(shared_cluster):
    invite = shared_cluster.cli("invite", "user", "newcomer").stdout
    said = shared_cluster.cli("login", invite, home=shared_cluster.folder / "newcomer").stderr
    assert "Try: slacktide run --scratch -- hostname" in said


def test_a_node_token_serves_only_the_name_that_it_was_made_for(shared_cluster, methods, tokens):
    impostor = agents_pb2.AgentMessage(hello=agents_pb2.Hello(name="n1"))
    with shared_cluster.channel(tokens["node"]) as channel:
        code = first_answer(channel, methods["Agents.Connect"], impostor)
    assert code == grpc.StatusCode.PERMISSION_DENIED


def test_a_queues_admin_may_cancel_its_jobs_but_not_read_them_and_that_is_logged(cluster):
    cluster.start('[queue.lab]\nadmins = ["ana"]')
    job = cluster.submit(["true"])
    with cluster.login("ana") as ana:
        assert ana.job(job.id).cancel() == 1
        with pytest.raises(AccessDenied):
            ana.job(job.id).retry()
    assert f"by=ana action=cancel job={job.id}" in cluster.log("server")


def test_revoking_a_user_ends_their_open_stream_and_outlasts_a_restart(cluster):
    cluster.start()
    unused = cluster.cli("invite", "user", "ana").stdout
    with cluster.login("ana") as ana:
        watching = ana.submit(["true"]).watch()
        assert next(watching).state == "pending"
        revoking = threading.Thread(target=cluster.cli, args=("revoke", "ana"))
        revoking.start()
        with pytest.raises(AccessDenied, match="revoked"):
            list(watching)
        revoking.join()

        cluster.server.kill()
        cluster.server.wait()
        cluster.start_server()
        with pytest.raises(AccessDenied):
            ana.nodes()
    cluster.cli("login", unused, home=cluster.folder / "again", status=1)
    assert "event=revoked" in cluster.log("server")
    assert "has no token" in cluster.cli("revoke", "ana", status=2).stderr


def test_revoking_a_node_ends_its_agent_and_its_invite_can_be_withdrawn(cluster):
    cluster.start()
    invite = cluster.cli("invite", "node").stdout
    agent = cluster.start_agent("lab-07", 1, "--join", invite.strip())

    assert "--node-invites" in cluster.cli("revoke", "lab-07").stderr

    eventually(lambda: agent.poll() == 1)
    cluster.wait_for_node("lab-07", "silent")
    assert "0 tokens and 1 invite" in cluster.cli("revoke", "--node-invites").stderr
    with pytest.raises(AccessDenied):
        redeem(invite, node="lab-08")


def test_a_name_that_a_user_and_a_node_share_is_revoked_one_at_a_time(shared_cluster):
    def revoke(*arguments, **options):
        return shared_cluster.cli("revoke", *arguments, **options).stderr

    invite = shared_cluster.cli("invite", "node").stdout
    redeem(invite, node="ubuntu")
    home = shared_cluster.folder / "ubuntu"
    shared_cluster.login("ubuntu", "--role", "admin").close()

    assert "revoke --user ubuntu" in revoke("ubuntu", status=2)
    assert "1 token and" in revoke("--node", "ubuntu", home=home)
    assert "you are ubuntu" in revoke("ubuntu", home=home, status=1)
    redeem(invite, node="ubuntu")
    assert "1 token and" in revoke("--user", "ubuntu")
    assert "1 token and" in revoke("ubuntu")


def test_a_revoke_frees_the_name_of_a_silent_node_but_not_its_files(cluster):
    invite = cluster.start().cli("invite", "node").stdout.strip()
    job = cluster.submit(["true"])
    capacity = {"millicores": 1000, "memory_bytes": 2**34}
    outgoing = queue.SimpleQueue()
    hello = {"name": "n1", "node_id": "a", "capacity": capacity, "version": __version__}
    outgoing.put(agents_pb2.AgentMessage(hello=hello))
    with cluster.channel(redeem(invite, node="n1", node_id="a").token) as channel:
        stream = AgentsStub(channel).Connect(iter(outgoing.get, None))
        next(stream)
        with pytest.raises(AccessDenied, match="connected already"):
            redeem(invite, node="n1", node_id="other")
        eventually(lambda: "assigned" in job.status().counts)
        outgoing.put(None)
    held = files_pb2.HeldAttempt(
        incarnation=cluster.journal_says("SELECT incarnation FROM cluster"),
        attempt=cluster.journal_says("SELECT next_attempt - 1 FROM cluster"),
    )
    cluster.wait_for_node("n1", "silent")

    for node_id in ("a", "other"):
        with pytest.raises(Refused, match="slacktide revoke --node n1"):
            redeem(invite, node="n1", node_id=node_id)
    cluster.cli("revoke", "--node", "n1")
    successor = redeem(invite, node="n1", node_id="other")

    with cluster.channel(successor.token) as channel, pytest.raises(grpc.RpcError, match="hold"):
        FilesStub(channel).ListBundles(files_pb2.ListBundlesRequest(held=held))


def test_another_machine_gets_the_name_of_an_idle_node_only_once_that_is_gone(cluster, methods):
    invite = cluster.start().cli("invite", "node").stdout.strip()
    cluster.start_agent("n1", 1, "--join", invite).kill()
    cluster.wait_for_node("n1", "silent")
    for node_id in ("other", ""):
        with pytest.raises(Refused, match="keeps its name"):
            redeem(invite, node="n1", node_id=node_id)
    first = load_credentials(next((cluster.folder / "n1").rglob("credentials.json")))
    connections = cluster.log("n1").count("event=connected")
    agent = cluster.start_agent("n1", 1)
    eventually(lambda: cluster.log("n1").count("event=connected") > connections)
    agent.send_signal(signal.SIGQUIT)
    cluster.wait_for_node("n1", "lost")

    redeem(invite, node="n1", node_id="other")

    with cluster.channel(first.token) as channel:
        code = first_answer(channel, methods["Health.Check"], health_pb2.HealthCheckRequest())
    assert code == grpc.StatusCode.UNAUTHENTICATED


def test_an_invite_cannot_take_the_name_of_a_lost_node_which_may_come_back(cluster):
    invite = cluster.start('node_lease = "1s"').cli("invite", "node").stdout.strip()
    cluster.start_agent("n1", 1, "--join", invite).kill()
    cluster.wait_for_node("n1", "lost")
    with pytest.raises(Refused, match="keeps its name"):
        redeem(invite, node="n1", node_id="other")
    cluster.start_agent("n1", 1).kill()
    cluster.wait_for_node("n1", "lost")

    cluster.cli("revoke", "--node", "n1")
    assert redeem(invite, node="n1", node_id="other").token


def test_an_invite_does_not_stay_on_the_agents_command_line_for_tasks_to_read(cluster):
    cluster.start()
    invite = cluster.cli("invite", "node").stdout.strip()
    for name, flags in (("n1", ["--join", invite]), ("n2", [f"--join={invite}"])):
        agent = cluster.start_agent(name, 1, *flags)
        assert f"role=node name={name}" in cluster.log("server")
        shown = " ".join(psutil.Process(agent.pid).cmdline())
        assert name in shown
        assert invite not in shown
