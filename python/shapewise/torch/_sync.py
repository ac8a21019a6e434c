"""Joins the ranks' profiles over `torch.distributed`."""

import hashlib
from typing import Any

import torch.distributed as dist

from .. import _log, _process
from .._native import Error, Profile
from . import _adapter


def sync(group: Any) -> None:
    if not (dist.is_available() and dist.is_initialized()):
        return
    if group is not None and dist.get_rank(group) < 0:
        return
    session = _adapter.session()
    # Whatever goes wrong on one rank, it must make the same collective calls as its peers.
    try:
        mine = session._facts().to_bytes()
    except Error as error:
        _log.warn_once(f"this rank's profile is not shared: {error}")
        mine = Profile().to_bytes()
    key, digest = _process.settings().key, hashlib.blake2b(mine, digest_size=16).digest()
    offers: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(offers, (key, digest), group=group)

    # Most ranks hold the same bytes, so each distinct profile travels once, if anyone lacks it.
    senders = {offer: rank for rank, offer in reversed(list(enumerate(offers)))}
    keys = [offered_key for offered_key, _ in senders]
    for (offered_key, offered_digest), rank in senders.items():
        if keys.count(offered_key) == 1:
            continue
        box = [mine if rank == dist.get_rank(group) else None]
        source = rank if group is None else dist.get_global_rank(group, rank)
        dist.broadcast_object_list(box, src=source, group=group)
        if offered_key == key and offered_digest != digest:
            try:
                session.merge(Profile.from_bytes(box[0] or b""))
            except Error as error:
                _log.warn_once(f"the profile of rank {source} is skipped: {error}", kind="sync")
    _process.publish()
