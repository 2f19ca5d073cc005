"""Defines `invite`, `login` and `revoke`, which say who may use a cluster."""

import sys
import time

import click

from slacktide._cli.arguments import open_connection
from slacktide._cli.output import remark, warn
from slacktide._formats.job_rules import check_priority
from slacktide._formats.names import check_name
from slacktide._formats.units import counted, parse_duration
from slacktide._host import home
from slacktide._rpc.invite import Invite, decode, encode, redeem
from slacktide.api.v1 import access_pb2
from slacktide.api.v1.access_pb2_grpc import AccessStub
from slacktide.errors import Refused

_ROLES = {
    "user": access_pb2.ROLE_USER,
    "admin": access_pb2.ROLE_ADMIN,
    "viewer": access_pb2.ROLE_VIEWER,
}
_LONGEST_INVITE = 4_096

_expires_option = click.option(
    "--expires", metavar="TIME", help="How long the invite works, like 1h. The default is a week."
)
_address_option = click.option(
    "--address", metavar="HOST:PORT", help="How they reach the server, if not as it believes."
)


@click.group()
def invite() -> None:
    """Make an invite: one string with the server's address, its fingerprint and a secret.

    Whoever has it can run code on the cluster, so send it as you would a password.

    \b
    Examples:
      slacktide invite node
      slacktide invite user ana
    """


@invite.command()
@_expires_option
@_address_option
def node(expires: str | None, address: str | None) -> None:
    """Make an invite that any number of nodes can join with, until it expires.

    \b
    Examples:
      slacktide invite node --expires 1d
      SLACKTIDE_JOIN=INVITE slacktide agent       (on each node)
    """
    request = access_pb2.InviteRequest(role=access_pb2.ROLE_NODE)
    next_step = "On each node, run: SLACKTIDE_JOIN=INVITE slacktide agent"
    _print_invite(request, expires, address, next_step)


@invite.command()
@click.argument("name")
@click.option(
    "--role",
    type=click.Choice(list(_ROLES), case_sensitive=False),
    default="user",
    help="A user runs jobs, an admin also operates the cluster, and a viewer only looks.",
)
@click.option("--max-priority", type=int, metavar="1..5", help="Let them go above a queue's limit.")
@_expires_option
@_address_option
def user(
    name: str, role: str, max_priority: int | None, expires: str | None, address: str | None
) -> None:
    """Make an invite that one person can log in with, once.

    \b
    Examples:
      slacktide invite user ana
      slacktide invite user oncall --max-priority 5
    """
    check_name(name, "user")
    if max_priority is not None:
        check_priority(max_priority)
    request = access_pb2.InviteRequest(role=_ROLES[role], name=name, max_priority=max_priority or 0)
    _print_invite(request, expires, address, f"Have {name} run: slacktide login INVITE")


def _print_invite(
    request: access_pb2.InviteRequest, expires: str | None, address: str | None, next_step: str
) -> None:
    if expires is not None:
        request.expires_seconds = parse_duration(expires)
    if address is not None:
        address = ",".join(home.split_addresses(address))
    reply = open_connection().call(AccessStub, lambda access: access.Invite, request)
    address = address or reply.address
    click.echo(encode(Invite(address, reply.fingerprint, reply.secret, reply.server_name)))
    until = time.strftime("%Y-%m-%d %H:%M", time.localtime(reply.expires_at))
    remark(f"It is for {address}, until {until}. {next_step}")
    if address.startswith(("127.", "localhost:", "[::1]")):
        remark("Only this machine can reach that address. See `slacktide server --listen`.")


@click.command()
@click.argument("text", metavar="INVITE")
def login(text: str) -> None:
    """Join a cluster, and keep the credentials in SLACKTIDE_HOME (by default ~/.slacktide).

    An INVITE of - is read from standard input, which keeps it out of the shell's history.

    \b
    Examples:
      slacktide login slacktide1_...
      SLACKTIDE_HOME=~/.slacktide-lab slacktide login - < invite.txt
    """
    if text == "-":
        text = sys.stdin.buffer.read(_LONGEST_INVITE).decode(errors="replace")
    decode(text)
    # Checked first, since an invite works only once.
    folder = home.make_private_folder(home.home())
    if (folder / home.NODE_FILE).exists() and (folder / home.CLIENT_FILE).exists():
        raise Refused(
            f"{folder} is the home of a server, and this would replace its admin's token: "
            "set SLACKTIDE_HOME to another folder"
        )
    credentials = redeem(text)
    home.save_credentials(folder / home.CLIENT_FILE, credentials)
    remark(f"Logged in to {credentials.server}. Try: slacktide run --scratch -- hostname")


@click.command()
@click.argument("name", required=False)
@click.option("--user", metavar="NAME", help="In place of NAME, if a node has that name too.")
@click.option("--node", metavar="NAME", help="In place of NAME, if a user has that name too.")
@click.option("--node-invites", is_flag=True, help="Let no more nodes join with an earlier invite.")
def revoke(name: str | None, user: str | None, node: str | None, node_invites: bool) -> None:
    """Withdraw every token and unused invite of a user or a node, at once.

    A user's jobs go on until they are cancelled. A node's tasks start elsewhere when its lease
    ends, and its name is free for another machine.

    \b
    Examples:
      slacktide revoke ana
      slacktide revoke lab-07 --node-invites
    """
    given = {"name": name, "user": user, "node": node}
    holder = {field: text for field, text in given.items() if text}
    if len(holder) > 1:
        raise click.UsageError("give only one of NAME, --user and --node")
    if not (holder or node_invites):
        raise click.UsageError("give the name of a user or a node, or --node-invites")
    request = access_pb2.RevokeRequest(node_invites=node_invites, **holder)
    reply = open_connection().call(
        AccessStub, lambda access: access.Revoke, request, repeatable=False
    )
    remark(f"Revoked {counted(reply.tokens, 'token')} and {counted(reply.invites, 'invite')}.")
    warn(reply.warnings)
