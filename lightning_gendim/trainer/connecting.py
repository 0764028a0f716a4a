"""Joins the ranks in a gloo group of the monitor's own, once for each of the user's groups."""

from datetime import timedelta
from weakref import WeakKeyDictionary

import torch.distributed as dist

from lightning_gendim._support.faults import Failure, explain
from lightning_gendim.trainer import roll_call
from lightning_gendim.validation.link import Link
from lightning_gendim.validation.ranks import Ranks

PATIENCE = timedelta(minutes=2)
_connected: WeakKeyDictionary[object, Ranks] = WeakKeyDictionary()


def connected_ranks(timeout: timedelta) -> Ranks:
    """Every rank must call this. If any cannot connect, each is on its own until the next call."""
    try:
        world = dist.group.WORLD
        if world not in _connected:
            _connected[world] = _connect(timeout)
        return _connected[world]
    except Exception as error:
        return Ranks(
            problem=f"the ranks could not connect over gloo ({explain(error)}; "
            "GLOO_SOCKET_IFNAME chooses its network interface)"
        )


def _connect(timeout: timedelta) -> Ranks:
    rank, size = dist.get_rank(), dist.get_world_size()
    store = dist.distributed_c10d._get_default_store()
    # The store outlives an attempt, and the addresses that it has left there.
    name = f"group/{(store.add('lightning_gendim/attempts', 1) - 1) // size}"
    # Not `new_group`: torch names groups by counting them, so it would rename the user's.
    own_store = dist.PrefixStore(f"lightning_gendim/{name}/gloo", store)  # type: ignore[attr-defined]
    ranks = Ranks(rank, size, Link(dist.ProcessGroupGloo(own_store, rank, size, PATIENCE), timeout))
    if not roll_call.everyone_is_present(ranks, name):
        raise Failure("a rank did not answer")
    return ranks
