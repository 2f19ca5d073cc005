import asyncio
import contextlib
import socket

import pytest

from slacktide._host.home import split_address
from slacktide.errors import Refused
from slacktide_rm.access.certificates import from_own_authority, new_authority
from slacktide_rm.port import Port, new_server


@pytest.mark.parametrize("turns", range(1, 6))
def test_a_cancel_while_one_server_gives_way_to_the_next_leaves_the_port_usable(tmp_path, turns):
    """A leader may hear that its lease is lost while it is already stepping down."""

    async def scenario():
        port, tls = Port("127.0.0.1:0", tmp_path / "port"), from_own_authority(new_authority())
        await port.answer_with(new_server(), tls)
        changing = asyncio.create_task(port.answer_with(new_server(), tls))
        for _ in range(turns):
            await asyncio.sleep(0)
        changing.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await changing
        socket.create_connection(split_address(port.listen)).close()
        await port.answer_with(new_server(), tls)
        socket.create_connection(split_address(port.listen)).close()
        await port.close()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(split_address(port.listen))

    asyncio.run(scenario())


def test_a_port_is_taken_from_the_moment_that_it_is_chosen(tmp_path):
    """Or two clusters that start together would both choose the usual one, and one would fail."""
    first = Port("127.0.0.1:0", tmp_path / "first")
    with pytest.raises(Refused, match="in use"):
        Port(first.listen, tmp_path / "second")
    asyncio.run(first.close())
