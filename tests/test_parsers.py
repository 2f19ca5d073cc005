"""Every parser that we wrote gives a value or a clear refusal, whatever is done to a sound input.

Each case starts from inputs that parse, so that the damage gets past the first check.
"""

import base64
import gzip
import io
import json
import random
import re
import time
import zlib
from pathlib import Path
from typing import NamedTuple

import msgspec
import pytest

from slacktide._formats import bundles, indices, units
from slacktide._host import home
from slacktide._rpc import invite
from slacktide._slurm import hostlist
from slacktide._slurm import request as slurm_request
from slacktide._slurm import script as slurm_script
from slacktide._slurm import values as slurm_values
from slacktide._submit import prepare, sheets
from slacktide.errors import SlacktideError
from slacktide_acquirer import config as acquirer_config
from slacktide_acquirer import store
from slacktide_acquirer.providers import last_words
from slacktide_acquirer.state import AcquirerState, Machine
from slacktide_nodeagent import config as agent_config
from slacktide_nodeagent.capacity import gauge
from slacktide_nodeagent.eviction import clouds
from slacktide_nodeagent.inputs import sources
from slacktide_nodeagent.keeper import cgroup, cgroup_mounts, lockfile, protocol
from slacktide_rm import config as server_config
from slacktide_rm.config.journal_url import parse_journal_url
from slacktide_rm.config.yarn import import_yarn
from slacktide_rm.services.lookup import page_numbers
from slacktide_simulator.readers.capacity import read_capacity
from slacktide_simulator.readers.workload import read_workload
from tests.nodeagent import metadata
from tests.nodeagent.test_capacity import V1, V2, host_with
from tests.simulator.test_readers import SWF, WORKLOAD, workflow
from tests.strategies import examples

ODD = [
    *("", " ", "0", "-1", "1", "0.0001", "1e999", "1e-999", "nan", "inf", "0x10", "1_0", "²", "٣"),
    *("9" * 19, "9" * 400, "9" * 5000, "0%", "101%", "\0", "\n", "\r", "\x1b[2J", "\ufeff", "é"),
    *("\udcff", "[]", "{}", "[[1]]", "{a=1}", "true", "null", '""', '"a"', "1979-05-27", "\\"),
    *"\"'[]{}<>,;:-%.=/$*@#",
    *("..", "${a}", "[" * 3000, "x" * 5000, " " * 5000, "1," * 3000),
]
PIECE = re.compile(r'"[^"\n]*"|\w+|.', re.DOTALL)
WORD = re.compile(r"[0-9]+|[^\W\d]+|.", re.DOTALL)
# A parser that took the square of its input's length would pass this many times over.
CPU_SECONDS = 2


def damaged(chance, text):
    for _ in range(chance.choice([1, 1, 1, 2, 3])):
        pieces = chance.choice([PIECE, WORD]).findall(text) or [""]
        values = [place for place, piece in enumerate(pieces) if re.match(r'["0-9]', piece)]
        place = chance.choice(values if values and chance.random() < 0.7 else range(len(pieces)))
        odd, own = chance.choice(ODD), pieces[place]
        pieces[place] = chance.choice([odd, odd, own + odd, chance.choice(pieces), own * 2, ""])
        text = "".join(pieces[:place] if chance.random() < 0.03 else pieces)
    return text


def raw(text):
    return text.encode(errors="surrogateescape")


def from_file(read, name="input", pack=bytes):
    def parse(text):
        Path(name).write_bytes(pack(raw(text)))
        return read(Path(name).absolute())

    return parse


def sealed_invite(text):
    """With a checksum that fits, as one made by another program would have."""
    body = bytes(32) + raw(text)
    content = base64.urlsafe_b64encode(body + zlib.crc32(body).to_bytes(4)).decode()
    return invite.decode(f"slacktide1_{content}")


def source_names(text):
    """A node gets it by gRPC, and so as valid UTF-8."""
    source = raw(text).decode(errors="replace")
    return sources.file_name(source), sources.shown(source)


def cloud(name):
    def parse(text):
        answer = raw(text).decode(errors="replace")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                clouds._Service,
                "find",
                lambda _, path, *__: clouds._Answer(
                    metadata.VM if "/name" in path else answer, metadata.NOW
                ),
            )
            return clouds.ask(name, "http://127.0.0.1:1")

    return parse


def yarn_xml(**values):
    prefix = "yarn.scheduler.capacity."
    properties = "".join(
        f"<property><name>{prefix}{key.replace('__', '.').replace('_', '-')}</name>"
        f"<value>{value}</value></property>"
        for key, value in values.items()
    )
    return f'<?xml version="1.0" encoding="UTF-8"?><configuration>{properties}</configuration>'


def acquirer_state():
    state = AcquirerState(prefix="p", provider="command", machines={"p-1": Machine(5.0)})
    state.pool.requested("p-1", 5.0)
    return msgspec.json.encode(state).decode()


SERVER = """\
listen = "0.0.0.0:7450"
advertise = "head:7450"
node_lease = "5m"
[scheduling]
order = "fair"
memory_per_core = "1G"
locality_load = "50%"
[queue.a]
share = "60%"
max = { cores = 12, memory = "10G", gpu = 2 }
submitters = ["ana", "@physics"]
[queue.a.b]
share = "3w"
user_min = "25%"
max_jobs = 10
[[mapping]]
group = "physics"
queue = "a.b"
"""
AGENT = """\
[agent]
name = "n1"
cores = 1.5
memory = "2G"
label = { arch = "hopper" }
resource = { gpu = 2 }
work_dir = "work"
data = ["."]
kill_grace = "5s"
eviction_notices = "aws"
eviction_url = "http://127.0.0.1:1"
eviction_signal = "SIGUSR1"
"""
ACQUIRER = """\
[acquirer]
name = "pool"
min_nodes = 1
max_nodes = 3
swap_fraction = 0.1
price_per_node_hour = 0.5
advertise = "head:7450"
state_dir = "state"
poll_every = "5s"
node = { cores = 2, memory = "4G", resource = { gpu = 1 }, label = { a = "b" } }
[acquirer.command]
create = ["a", "b"]
delete = ["a"]
list = ["a"]
"""
JOB = """\
name = "taxi"
priority = 2
after = [1]
[stage.map]
command = ["python3", "trips.py"]
array = "1-9:2%2"
cores = 0.5
memory = "2G"
retries = 1
env = { A = "b" }
resource = { gpu = 1 }
stdout = "out-{task}"
[stage.reduce]
after = ["map"]
estimate = "30s"
command = "sort part-*"
"""
YARN = yarn_xml(
    root__queues="a,b",
    root__a__capacity=60,
    root__a__user_limit_factor=1.5,
    root__a__maximum_applications=10,
    root__a__acl_submit_applications="ana physics",
    root__b__capacity=40,
    root__b__maximum_capacity=50,
    root__b__maximum_allocation_mb=2048,
    root__b__maximum_application_lifetime=60,
    queue_mappings="u:ana:a,g:physics:b",
)
YARN_ABSOLUTE = yarn_xml(root__queues="a", root__a__capacity="[memory=10240,vcores=12]")
CAPACITY = "time,node,cores,memory\n0,a,8,2G\n60,a,1.5,\n"
NAMED_TASKS = "job,submit,cores,estimate,duration,priority,memory,stage,after\n"
NAMED_TASKS += "1,0,1,5m,9,5,2G,map,\n1,0,1,1,2,5,,reduce,map\n"
CREDENTIALS = {"server": "a:1,b:2", "token": "t", "authority": "x", "server_name": "s"}


class Parser(NamedTuple):
    parse: object
    sound: list
    refusal: type = SlacktideError


PARSERS = {
    "size": Parser(units.parse_size, ["1.5 GiB", "512M"]),
    "duration": Parser(units.parse_duration, ["1h30m", "2-01:30:00", "0.5s"]),
    "cores": Parser(units.parse_cores, ["0.5", "16"]),
    "array": Parser(indices.parse_array, ["1,3,5-9", "0-99:10%8"]),
    "selection": Parser(indices.parse_selection, ["1,3,5-9:2"]),
    "page token": Parser(lambda text: page_numbers(text, 2), ["3:1001"]),
    "address": Parser(home.split_address, ["head:7450", "[::1]:7450"]),
    "invite": Parser(invite.decode, [invite.encode(invite.Invite("a:1", bytes(32), "s"))]),
    "invite's content": Parser(sealed_invite, ["head:7450 secret slacktide"]),
    "credentials": Parser(
        from_file(lambda path: home.load_credentials(path).addresses), [json.dumps(CREDENTIALS)]
    ),
    "job file": Parser(from_file(lambda path: prepare.prepare(path, {}), "job.toml"), [JOB]),
    "sheet": Parser(
        from_file(sheets.read_sheet, "a.csv"), ['id,r1\na,"x,1"\nb,2\n', "id\tn\na\t1\nb\t2\n"]
    ),
    "server file": Parser(from_file(server_config.load), [SERVER]),
    "journal URL": Parser(parse_journal_url, ["postgresql://u:p@a:5432,[::1]/db?sslmode=require"]),
    "agent file": Parser(from_file(agent_config.load), [AGENT]),
    "acquirer file": Parser(from_file(acquirer_config.load), [ACQUIRER]),
    "acquirer state": Parser(
        from_file(lambda path: store.read(path.parent), "pool.json"), [acquirer_state()]
    ),
    "provider's output": Parser(lambda text: last_words(raw(text)), ["no quota\nslacktide1_ab"]),
    "YARN XML": Parser(from_file(import_yarn), [YARN, YARN_ABSOLUTE]),
    "capacity trace": Parser(from_file(read_capacity), [CAPACITY]),
    "gzipped trace": Parser(from_file(read_capacity, "a.gz", gzip.compress), [CAPACITY]),
    "workload": Parser(from_file(read_workload), [WORKLOAD, NAMED_TASKS]),
    "SWF": Parser(from_file(read_workload), [SWF]),
    "SWIM": Parser(from_file(read_workload), ["job0\t49\t49\t740773\t2339561\t627471\n"]),
    "WfFormat": Parser(
        from_file(read_workload), [workflow(("a", "p", 1.5, []), ("b", "q", 2, ["a"]))]
    ),
    "cores file": Parser(from_file(gauge._read_file), ["1.5\n"]),
    "bundle's path": Parser(
        lambda text: bundles.check_entries([bundles.Entry(text, 1, sha256="0" * 64)]), ["a/b.c"]
    ),
    "glob to collect": Parser(bundles.check_pattern, ["out/*.csv"]),
    "input's URL": Parser(source_names, ["https://u:p@h:1/a%20b?c=1"]),
    "Azure notice": Parser(
        cloud("azure"),
        [json.dumps({"Events": [metadata.azure_event("Preempt", 30)]})],
        clouds.CloudSilent,
    ),
    "AWS notice": Parser(
        cloud("aws"), ['{"action": "stop", "time": "2020-05-01T12:02:00Z"}'], clouds.CloudSilent
    ),
    "Google notice": Parser(cloud("google"), ["TRUE"], clouds.CloudSilent),
    "Slurm hosts": Parser(hostlist.expand, ["n[01-03,7],gpu1"]),
    "Slurm time": Parser(slurm_values.parse_time_limit, ["1-02:03:04", "90"]),
    "Slurm memory": Parser(slurm_values.parse_memory, ["4G", "100"]),
    "Slurm signal": Parser(slurm_values.parse_alarm, ["B:USR1@60", "10"]),
    "Slurm job id": Parser(slurm_values.parse_job_id, ["7_3", "7"]),
    "Slurm date": Parser(
        lambda text: slurm_values.parse_moment(text, 1e9), ["2020-05-01T12:00", "now-2days"]
    ),
    "Slurm dependency": Parser(slurm_request.parse_dependencies, ["afterok:1:2,afterany:3"]),
    "Slurm script": Parser(
        lambda text: slurm_script.read_script(io.BytesIO(raw(text))),
        ['#!/bin/sh\n#SBATCH -J "a b" --time=5 # note\ntrue\n'],
    ),
}


@pytest.mark.parametrize("name", PARSERS)
def test_a_damaged_input_is_read_or_refused_briefly_and_quickly(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLACKTIDE_HOME", str(tmp_path))
    parse, sound, refusal = PARSERS[name]
    chance = random.Random(name)
    for text in sound:
        parse(text)
    nested = ["[" * 5000, '{"a":' * 5000]
    for text in nested + [damaged(chance, chance.choice(sound)) for _ in range(examples(120))]:
        began = time.thread_time()
        try:
            parse(text)
        except refusal as error:
            message = str(error)
        except Exception as error:
            error.add_note("on " + repr(re.sub(r"(..)\1{20,}", r"\1...", text)))
            raise
        else:
            message = "read"
        assert 0 < len(message) < 2000, message[:200]
        assert time.thread_time() - began < CPU_SECONDS, text[:200]


@pytest.mark.parametrize("seed", range(examples(12)))
def test_any_quota_and_cpuset_that_a_kernel_can_write_give_the_tightest(tmp_path, seed):
    chance = random.Random(seed)
    spans = [sorted(chance.choices(range(64), k=2)) for _ in range(chance.randint(1, 4))]
    cpuset = ",".join(f"{a}-{b}" if a < b else str(a) for a, b in spans)
    limits, files = [1000 * len({cpu for a, b in spans for cpu in range(a, b + 1)})], {}
    for group in ("lab", "lab/agent"):
        quota, period = chance.choice([0, chance.randint(1000, 10**7)]), chance.randint(1000, 10**6)
        limits += [quota * 1000 // period] if quota else []
        files[f"cg/{group}/cpu.max"] = f"{quota or 'max'} {period}"
        files[f"cg/cpu/{group}/cpu.cfs_quota_us"] = str(quota or -1)
        files[f"cg/cpu/{group}/cpu.cfs_period_us"] = str(period)
    files["cg/lab/cpuset.cpus.effective"] = files["cg/cpuset/lab/cpuset.effective_cpus"] = cpuset
    host = host_with(tmp_path, chance.choice([V1, V2]) | files)
    assert host.millicores(set(range(64))) == min(limits)


# Whatever may be in a folder's name, and means something in /proc/self/cgroup or mountinfo.
NAME_PIECES = [
    "a",
    ".b",
    " ",
    "\t",
    " - ",
    ":",
    ",",
    "\\",
    "\\040",
    "é",
    "\udcff",
    "\r",
    "\x85",
    "..c",
]


def odd_names(chance, least=0):
    count = chance.randint(least, 3)
    return ["".join(chance.choices(NAME_PIECES, k=chance.randint(1, 3))) for _ in range(count)]


def as_in_mountinfo(names):
    return re.sub(r"[ \t\n\\]", lambda char: f"\\{ord(char[0]):03o}", "/" + "/".join(names))


def test_the_own_cgroup_is_found_whatever_it_and_its_mount_are_called(tmp_path):
    chance, proc = random.Random(1), tmp_path / "proc/self"
    proc.mkdir(parents=True)
    for _ in range(examples(200)):
        hidden, below, point = odd_names(chance), odd_names(chance), odd_names(chance, 1)
        controller, listed, kind = chance.choice(
            [("", "", "cgroup2"), ("cpu", "cpu", "cgroup"), ("cpu", "cpuacct,cpu", "cgroup")]
        )
        groups = [f"1:{listed}:/{'/'.join(hidden + below)}", "2:cpuset:/x", "3:name=cpu:/y"]
        tags = chance.choice(["", " shared:4", " shared:4 master:1"])
        mounts = [
            f"9 1 0:2 {as_in_mountinfo(hidden)} {as_in_mountinfo(point)} rw{tags}"
            f" - {kind} x rw,{listed}",
            f"8 1 0:2 {as_in_mountinfo(hidden + below)}z /other rw - {kind} x rw,{listed}",
            "7 1 0:3 / /set rw - cgroup cgroup rw,cpuset",
            f"6 1 0:4 / {as_in_mountinfo(odd_names(chance, 1))} rw - tmpfs  rw,cpu",
        ]
        for name, lines in (("cgroup", groups), ("mountinfo", mounts)):
            (proc / name).write_bytes(raw("\n".join(chance.sample(lines, len(lines))) + "\n"))
        expected = [str(tmp_path.joinpath(*point, *below[:n])) for n in range(len(below), -1, -1)]
        assert cgroup_mounts.lineage(controller, str(tmp_path)) == expected


@pytest.mark.parametrize("version", [1, 2])
def test_a_cgroups_counters_are_read_in_any_order_and_are_none_if_missing(tmp_path, version):
    chance, folder = random.Random(version), str(tmp_path)
    if version == 1:
        group, prefix = cgroup.V1(dict.fromkeys(cgroup.V1_CONTROLLERS, folder)), "total_"
    else:
        group, prefix = cgroup.V2(folder, cgroup.V2_CONTROLLERS), ""
    assert (group.cpu_seconds(), group.peak_bytes(), group.oom_kills()) == (None, None, None)
    assert group.memory_in_use() == (0, 0)

    def table(values, *others):
        pairs = [*values.items(), *((name, chance.getrandbits(40)) for name in others)]
        return "\n".join(f"{name} {value}" for name, value in chance.sample(pairs, len(pairs)))

    for _ in range(examples(30)):
        seconds = chance.getrandbits(30)
        peak, kills, *sizes = (chance.getrandbits(chance.choice([1, 20, 63])) for _ in range(7))
        kinds = ("active_anon", "inactive_anon", "unevictable", "active_file", "inactive_file")
        memory = {prefix + kind: size for kind, size in zip(kinds, sizes, strict=True)}
        files = {
            "cpuacct.usage": seconds * 10**9,
            "cpu.stat": table({"usage_usec": seconds * 10**6}, "user_usec", "nr_periods"),
            "memory.max_usage_in_bytes": peak,
            "memory.peak": peak,
            "memory.oom_control": table({"oom_kill": kills}, "oom_kill_disable", "under_oom"),
            "memory.events": table({"oom_kill": kills}, "oom", "oom_group_kill"),
            "memory.stat": table(memory, "anon", "file", *(kinds if prefix else ())),
        }
        for name, content in files.items():
            (tmp_path / name).write_text(f"{content}\n")
        assert (group.cpu_seconds(), group.peak_bytes(), group.oom_kills()) == (
            seconds,
            peak,
            kills,
        )
        assert group.memory_in_use() == (sum(sizes[:3]), sum(sizes[3:]))


def test_a_keepers_record_that_is_cut_anywhere_names_nothing_but_its_own(tmp_path):
    chance, path = random.Random(1), tmp_path / "lock"
    folders = ["/" + "/".join(odd_names(chance, 1)) for _ in range(4)]
    with path.open("w+b") as lock:
        record = lockfile.Lockfile(lock.fileno())
        record.add_cgroups(folders)
    whole = path.read_bytes()
    assert lockfile.read(str(path)) == (record.tag, folders)
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        if found := lockfile.read(str(path)):
            assert found == (record.tag, folders[: len(found[1])])


def test_the_keepers_messages_survive_any_text_and_any_split():
    chance = random.Random(1)
    for _ in range(examples(50)):
        sent = [protocol.Stop(*chance.choices(ODD, k=3)) for _ in range(4)]
        stream, decoder, received = b"".join(map(protocol.encode, sent)), protocol.Decoder(), []
        while stream:
            size = chance.choice([1, 7, 100, 10_000])
            received, stream = received + decoder.feed(stream[:size]), stream[size:]
        assert received == sent
