"""`accelerate`: the same module, on faster kernels. Nothing here knows any particular network."""

from torch import nn

from plainnet.arguments import type_checked
from plainnet.engine.cpu.memory import Workspace
from plainnet.engine.executor import Executor
from plainnet.engine.proxy import Proxy, make_proxy, original_of
from plainnet.engine.snapshot import take_snapshot
from plainnet.errors import check_choice
from plainnet.options import PRECISIONS


@type_checked()
def accelerate[Module: nn.Module](module: Module, precision: str = "exact", frozen: bool = False) -> Module:
    """A stand-in for `module` whose convolutions, norms, activations, pools and dense layers run faster.

    `precision` is "exact" for float32, or "fast" for 16 bits: int16 within a CPU's convolutions, and autocast on CUDA.

    The two share parameters, buffers, hooks and training mode. With `frozen`, the stand-in is instead a snapshot
    in evaluation mode, with hooks of its own, whose weights are prepared once; gradients still reach the input.
    """
    check_choice("precision", precision, PRECISIONS)
    source = take_snapshot(original_of(module)) if frozen else original_of(module)
    return make_proxy(source, Executor(source.parameters() if frozen else None, precision))  # type: ignore[return-value]


def accelerate_lending[Module: nn.Module](module: Module, precision: str) -> Module:
    """A frozen stand-in whose maps are its own buffers, channels last and only to be read."""
    source = take_snapshot(module)
    return make_proxy(source, Executor(source.parameters(), precision, lends=True))  # type: ignore[return-value]


def workspace_of(quick: nn.Module) -> Workspace:
    """Where a stand-in's buffers come from."""
    return quick._proxy_children.executor.workspace if isinstance(quick, Proxy) else Workspace()
