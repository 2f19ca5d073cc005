"""Ports that stay a server's own while it is down."""

import socket


def reserve(host):
    """No search for a free port finds this socket's, yet a server that names it can listen there.

    While none does, connections are refused.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    return holder
