"""Defines `dashboard`, which prints a link that signs a browser in."""

from urllib.parse import urlsplit

import click

from slacktide._cli.arguments import open_connection
from slacktide._cli.output import remark
from slacktide._formats.units import format_duration
from slacktide._host.home import split_address
from slacktide.api.v1.dashboard_pb2 import CreateLinkRequest
from slacktide.api.v1.dashboard_pb2_grpc import DashboardStub


@click.command()
@click.option(
    "--address",
    metavar="HOST[:PORT]",
    help="How your browser reaches the dashboard, if not as the server believes.",
)
def dashboard(address: str | None) -> None:
    """Print a link that signs a browser in to the dashboard, as you.

    The link works once, within five minutes. The page only reads, and shows what you may see.

    \b
    Examples:
      slacktide dashboard
      xdg-open "$(slacktide dashboard)"
      slacktide dashboard --address localhost:8000      (through ssh -L)
    """
    host, port = split_address(address) if address is not None else ("", 0)
    reply = open_connection().call(DashboardStub, lambda stub: stub.CreateLink, CreateLinkRequest())
    url = urlsplit(reply.url)
    if address is not None:
        url = url._replace(netloc=f"{host}:{url.port if address.strip() == host else port}")
    click.echo(url.geturl())
    remark(f"Open it within {format_duration(reply.valid_seconds)}. It works once.")
    if fingerprint := reply.certificate_fingerprint:
        remark("If the browser warns of the certificate, go on only if its SHA-256 fingerprint is")
        remark(fingerprint.hex())
