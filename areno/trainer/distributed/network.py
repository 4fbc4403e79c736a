"""The network interface on which Gloo reaches the other machines. Imports no torch.

Gloo listens on the address of the machine's host name. Debian and Ubuntu map that name to 127.0.1.1, and then the other
machines are told to connect to themselves. NCCL looks for an interface on its own.
"""

import os
import socket
from ipaddress import IPv4Address, IPv4Network

import psutil

from areno.errors import InputError

VARIABLE = "GLOO_SOCKET_IFNAME"


def name_gloo_interface() -> None:
    """Sets Gloo's variable where its default cannot work. Call it before the first group is made."""
    first_host = os.environ.get("MASTER_ADDR", "localhost")
    count = os.environ.get("WORLD_SIZE", "1")
    one_machine = os.environ.get("LOCAL_WORLD_SIZE", count) == count or first_host in ("localhost", "127.0.0.1", "::1")
    if VARIABLE in os.environ or one_machine or _outside_addresses(socket.gethostname()):
        return
    networks, first = _networks(), _outside_addresses(first_host)
    shared = {name for name, network in networks if any("." in at and IPv4Address(at) in network for at in first)}
    names = sorted(shared or {name for name, _ in networks})
    if len(names) != 1:
        raise InputError(
            f"the other machines cannot reach this one, because its name {socket.gethostname()} has no outside address."
            f" Set {VARIABLE} to the interface that leads to them. This one has: {', '.join(names) or 'none'}"
        )
    os.environ[VARIABLE] = names[0]


def _outside_addresses(host: str) -> list[str]:
    """Those that the name resolves to here, unless the first is a loopback address."""
    try:
        addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except socket.gaierror:
        return []
    return [] if addresses[0].startswith("127.") or addresses[0] == "::1" else addresses


def _networks() -> list[tuple[str, IPv4Network]]:
    """The interfaces that are up and lead outside, each with its subnet."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    found = [
        (name, IPv4Network(f"{address.address}/{address.netmask or 32}", strict=False))
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if name in up and address.family == socket.AF_INET
    ]
    return [(name, network) for name, network in found if not network.is_loopback]
