"""A job manager that adds tasks as results arrive: it closes in on the lowest point of a curve.

    python refine.py

Each task prints the curve's height at one point. A result that is the best so far earns two more
tasks, on either side of it and closer in. Nothing waits for a whole round to end.
"""

import json
import os
import queue
from pathlib import Path

import grpc

from slacktide import Client
from slacktide.api.v1 import jobs_pb2, managers_pb2, managers_pb2_grpc, spec_pb2

# Stands for a long simulation.
HEIGHT = ["awk", "BEGIN { x = ARGV[1]; print (x - 0.7) ^ 2 }"]
FINEST_STEP = 0.01


def connect() -> grpc.Channel:
    """What a client in any language does with the file that `slacktide login` writes."""
    home = Path(os.environ.get("SLACKTIDE_HOME", "~/.slacktide")).expanduser()
    login = json.loads((home / "client.json").read_text())
    security = grpc.composite_channel_credentials(
        grpc.ssl_channel_credentials(login["authority"].encode()),
        grpc.access_token_call_credentials(login["token"]),
    )
    options = [
        ("grpc.ssl_target_name_override", login["server_name"]),
        ("grpc.enable_http_proxy", 0),
    ]
    return grpc.secure_channel(login["server"].split(",")[0], security, options)


def main() -> None:
    outgoing = queue.SimpleQueue()
    # Each point is one ask, known by its name.
    points, unanswered = {}, set()
    heights = {}

    def say(**body) -> None:
        outgoing.put(managers_pb2.ManagerMessage(**body))

    def try_around(middle: float, step: float) -> None:
        for x in (middle - step, middle + step):
            name = f"point-{len(points)}"
            points[name] = x, step
            unanswered.add(name)
            say(ask=spec_pb2.StageSpec(name=name))

    with connect() as channel, Client() as client:
        spec = spec_pb2.JobSpec(name="refine", env={"PATH": os.environ["PATH"]})
        say(open=jobs_pb2.SubmitRequest(spec=spec))
        for event in managers_pb2_grpc.ManagersStub(channel).Manage(iter(outgoing.get, None)):
            match event.WhichOneof("body"):
                case "opened":
                    job = client.job(event.opened)
                    try_around(0.5, 0.25)
                case "grant":
                    command = [*HEIGHT, str(points[event.grant.stage][0])]
                    say(launch=managers_pb2.GrantLaunch(grant=event.grant.id, command=command))
                case "ended":
                    unanswered.remove(name := event.ended.stage)
                    if event.ended.state == jobs_pb2.TASK_STATE_SUCCEEDED:
                        x, step = points[name]
                        heights[x] = float(b"".join(c.stdout for c in job.logs(stage=name)))
                        rivals = [heights.get(p, 9e99) for p, s in points.values() if s == step]
                        if heights[x] == min(rivals) and step > FINEST_STEP:
                            try_around(x, step / 2)
                    if not unanswered:
                        say(finish=managers_pb2.Finish(succeeded=bool(heights)))
        outgoing.put(None)
    print(f"lowest near {min(heights, key=heights.get):.1f}, after {len(points)} tasks")


if __name__ == "__main__":
    main()
