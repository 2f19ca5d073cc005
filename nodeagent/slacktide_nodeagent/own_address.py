"""This module finds the address at which tasks on other nodes can reach this one."""

import asyncio
import contextlib
import ipaddress
import socket
from pathlib import Path

import psutil

from slacktide._host.home import split_address

_LOOKUP_SECONDS = 2.0


async def own_address(server: str) -> str:
    """The one on the way to the server, or to the world if the server is here. It may be empty."""
    address = ""
    with contextlib.suppress(OSError):
        async with asyncio.timeout(_LOOKUP_SECONDS):
            # To connect a datagram socket chooses a route, and sends nothing.
            transport, _ = await asyncio.get_running_loop().create_datagram_endpoint(
                asyncio.DatagramProtocol, remote_addr=split_address(server)
            )
        address = transport.get_extra_info("sockname")[0].partition("%")[0]
        transport.close()
        if ipaddress.ip_address(address).is_loopback:
            return _on_default_route() or address
    return address


def _on_default_route() -> str:
    routes = (line.split() for line in Path("/proc/net/route").read_text().splitlines())
    interface = next((route[0] for route in routes if route[1] == "00000000"), "")
    addresses = psutil.net_if_addrs().get(interface, [])
    return next((each.address for each in addresses if each.family == socket.AF_INET), "")
