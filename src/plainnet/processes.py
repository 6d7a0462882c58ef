"""Share a job among the processes that torchrun starts. Outside `joined`, all of this acts as one process would."""

import inspect
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import wraps
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from plainnet.errors import PlainnetError
from plainnet.terminal import muted

_PATIENCE = timedelta(hours=12)  # one machine may still be decoding ImageNet while the others are ready
_PEER_HAS_GONE = re.compile(
    "(closed|reset) by (remote )?peer|broken pipe|remote process exited|forcibly closed", re.IGNORECASE
)


class World(NamedTuple):
    rank: int
    size: int
    on_this_machine: int


_ALONE = World(0, 1, 1)
_world = ContextVar("world", default=_ALONE)


def world() -> World:
    return _world.get()


@contextmanager
def _as(member: World) -> Iterator[None]:
    token = _world.set(member)
    try:
        yield
    finally:
        _world.reset(token)


@contextmanager
def joined() -> Iterator[None]:
    """Under torchrun, every process must make the same calls of plainnet in here. Only the first speaks or writes."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    # Imported any later, it keeps the group in its default arguments, and gloo's threads then abort the exit.
    import_module("torch.distributed.nn")
    has_cards = torch.cuda.is_available() and distributed.is_nccl_available()
    if has_cards:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    try:
        distributed.init_process_group("cpu:gloo,cuda:nccl" if has_cards else "gloo", timeout=_PATIENCE)
        member = World(distributed.get_rank(), distributed.get_world_size(), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        with _as(member), muted(member.rank > 0):
            yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower() and not isinstance(error, distributed.DistError):
            raise
        raise PlainnetError(_explain_failure(str(error))) from error
    distributed.destroy_process_group()  # not after an error, when it might wait for the others


def _explain_failure(report: str) -> str:
    cause = " ".join(report.split())
    if _PEER_HAS_GONE.search(cause):
        return "Another process of this job has stopped. A run goes on with `plainnet resume`."
    cure = " Start at most one process for each card, or use --device cpu." if "Duplicate GPU" in cause else ""
    return f"The processes of this job cannot work together: {cause.rstrip('.')}.{cure}"


def shard(count: int) -> slice:
    """This process's part of so many items. The parts cover each item once."""
    rank, size, _ = world()
    return slice(count * rank // size, count * (rank + 1) // size)


def all_reduce(tensor: Tensor) -> Tensor:
    """Add up every process's tensor, in place."""
    if world().size > 1:
        distributed.all_reduce(tensor)
    return tensor


def average(vectors: Sequence[Tensor]) -> None:
    """Give each its mean over the processes, in one exchange."""
    if vectors:
        means = all_reduce(torch.cat(list(vectors))).div_(world().size)
        for vector, mean in zip(vectors, means.split([len(each) for each in vectors]), strict=True):
            vector.copy_(mean)


def sharing_gradients(net: nn.Module) -> nn.Module:
    """For processes that start with the same weights. Its buffers are left alone."""
    if world().size == 1:
        return net
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
    shared = DistributedDataParallel(net, init_sync=False, **options)
    if next(net.parameters()).is_cpu:
        shared.register_comm_hook(world().size, _average_each)
    return shared


def _average_each(size: int, bucket: distributed.GradBucket) -> Future[Tensor]:
    """A sum's rounding depends on its place in the bucket, which moves after a first step, and so on resuming."""
    sums = [distributed.all_reduce(own.div_(size), async_op=True).get_future() for own in bucket.gradients()]

    def whole_bucket(done: Future[Any]) -> Tensor:
        done.wait()  # which passes on a failure
        return bucket.buffer()

    return torch.futures.collect_all(sums).then(whole_bucket)


def rank_zero_only[**Arguments, Outcome](function: Callable[Arguments, Outcome]) -> Callable[Arguments, Outcome]:
    """The first process makes the call, and all get its outcome."""

    @wraps(function)
    def shared(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Outcome:
        if world().size == 1:
            return function(*args, **kwargs)
        own = _attempt(function, *args, **kwargs) if world().rank == 0 else None
        distributed.broadcast_object_list(parcel := [own], 0)
        return _unless_mistaken(own if world().rank == 0 else parcel[0])

    return shared


def in_turns[Item, Outcome](function: Callable[[Item], Outcome], items: Sequence[Item]) -> Iterator[Outcome]:
    """`map`, with the items dealt out to the processes. All of them get every outcome, in order."""
    rank, size, _ = world()
    if size == 1:
        yield from map(function, items)
        return
    for start in range(0, len(items), size):
        turn = items[start : start + size]
        outcomes = [None] * size
        distributed.all_gather_object(outcomes, _attempt(function, turn[rank]) if rank < len(turn) else None)
        yield from map(_unless_mistaken, outcomes[: len(turn)])


def _attempt(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A user's mistake is returned, so that every process can raise it."""
    try:
        with _as(_ALONE):
            return function(*args, **kwargs)
    except PlainnetError as error:
        return error


def _unless_mistaken(outcome: Any) -> Any:
    if isinstance(outcome, PlainnetError):
        raise outcome
    return outcome
