"""The choice of Gloo's interface, on made-up machines. Nothing here opens a socket or resolves a name."""

import os
import socket
from types import SimpleNamespace

import psutil
import pytest

from areno import InputError
from areno.trainer.distributed.network import name_gloo_interface

TWO_MACHINES = {"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8", "MASTER_ADDR": "first"}
ONE_CABLE = {"lo": "127.0.0.1", "eth0": "10.0.0.2", "down0": "10.0.9.2"}
WITH_DOCKER = ONE_CABLE | {"docker0": "172.17.0.1"}


def chosen(monkeypatch, hosts, interfaces, **variables):
    def resolve(host, *_, **__):
        if host not in hosts:
            raise socket.gaierror
        return [(None, None, None, None, (hosts[host], 0))]

    cards = {
        name: [SimpleNamespace(family=socket.AF_INET, address=address, netmask="255.255.255.0")]
        for name, address in interfaces.items()
    }
    monkeypatch.setattr(os, "environ", TWO_MACHINES | variables)
    monkeypatch.setattr(socket, "gethostname", lambda: "own")
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: cards)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {name: SimpleNamespace(isup=name != "down0") for name in cards})
    name_gloo_interface()
    return os.environ.get("GLOO_SOCKET_IFNAME")


@pytest.mark.parametrize(
    ("hosts", "interfaces", "variables", "expected"),
    [
        pytest.param({"own": "127.0.1.1"}, ONE_CABLE, {"MASTER_ADDR": "own"}, "eth0", id="the only interface"),
        pytest.param({"own": "127.0.1.1", "first": "10.0.0.1"}, WITH_DOCKER, {}, "eth0", id="the first host's subnet"),
        pytest.param({"first": "10.0.0.1"}, WITH_DOCKER, {}, "eth0", id="a name without an address"),
        pytest.param({"own": "10.0.0.2"}, WITH_DOCKER, {}, None, id="the default works"),
        pytest.param({"own": "127.0.1.1"}, WITH_DOCKER, {"WORLD_SIZE": "8"}, None, id="one machine"),
        pytest.param({"own": "127.0.1.1"}, WITH_DOCKER, {"MASTER_ADDR": "localhost"}, None, id="two launchers on one"),
        pytest.param({"own": "127.0.1.1"}, ONE_CABLE, {"GLOO_SOCKET_IFNAME": "ib0"}, "ib0", id="the user's choice"),
    ],
)
def test_the_interface_is_named_where_the_default_cannot_work(monkeypatch, hosts, interfaces, variables, expected):
    assert chosen(monkeypatch, hosts, interfaces, **variables) == expected


def test_where_it_is_not_plain_the_user_is_asked(monkeypatch):
    with pytest.raises(InputError, match=r"Set GLOO_SOCKET_IFNAME .* has: docker0, eth0$"):
        chosen(monkeypatch, {"own": "127.0.1.1"}, WITH_DOCKER, MASTER_ADDR="own")
