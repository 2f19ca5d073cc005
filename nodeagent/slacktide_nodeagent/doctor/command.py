"""This is `slacktide doctor`. Anything slow to import waits until the command runs."""

import os
import sys
from pathlib import Path

import click

from slacktide._formats.text import printable


@click.command()
@click.option("--config", metavar="FILE", help="The agent's TOML file.")
@click.option("--name", metavar="NAME", help="The agent's --name, if it has one.")
@click.option("--work-dir", metavar="DIR", help="The agent's --work-dir, if it has one.")
def doctor(config: str | None, **flags: str | None) -> None:
    """Say what an agent could and could not do on this host, and how to mend each lack.

    Run it as the agent is run: with its account, variables and configuration. It changes nothing,
    so the agent may be running. A line is `ok`, `limited` if tasks would run with less than they
    could have, or `broken` if none would run. The exit code is 1 if any is broken.

    \b
    Examples:
      slacktide doctor
      slacktide doctor --config /etc/slacktide/slacktide.toml --work-dir /var/lib/slacktide-agent
    """
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # Taken out, so that no tool that is run inherits it.
    invite = os.environ.pop("SLACKTIDE_JOIN", "") or None

    from slacktide._host.logging import configure_logging
    from slacktide_nodeagent.config import load, with_flags
    from slacktide_nodeagent.doctor.checks import examine
    from slacktide_nodeagent.doctor.finding import Health

    configure_logging()
    settings = with_flags(load(Path(config) if config else None), flags)
    is_broken = False
    for topic, finding in examine(settings, invite):
        is_broken |= finding.health is Health.BROKEN
        print(f"{topic:<12}{finding.health:<9}{printable(finding.fact)}", flush=True)
        if finding.step:
            print(f"{'':<21}To mend it, {printable(finding.step)}.", flush=True)
    sys.exit(1 if is_broken else 0)
