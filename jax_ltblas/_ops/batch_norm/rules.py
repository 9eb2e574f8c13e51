"""Where cuDNN is known to beat XLA's kernels for the plain definition, as measured on an H100."""

from jax_ltblas._choice.task import Rule
from jax_ltblas._ops.batch_norm.strategy import Strategy

# With fewer, cuDNN is slow. With more, XLA has enough blocks of threads whatever the rows.
_MIN_CHANNELS, _MAX_CHANNELS = 16, 4096
# Up to this many rows, XLA has one block of threads sum all the rows of this many channels.
_UNSPLIT_ROWS, _BLOCK_CHANNELS = 4096, 32
# From this many values a block, that takes longer than cuDNN's fused forward and backward passes.
_SLOW_BLOCK_VALUES = 16_384
# It takes this many times more without a backward pass, and again without a ReLU to fuse.
_HANDICAP = 4
# On a short, wide and small array, launches weigh enough to decide.
_SHORT_ROWS, _WIDE_CHANNELS, _SMALL_BYTES = 8192, 256, 12 * 2**20
# cuDNN is at its fastest on these. On smaller arrays, XLA matches it. On larger ones, it gains less
# than a model loses by not fusing the neighbours.
_NARROW_CHANNELS, _NARROW_BYTES = (64, 128), range(32 * 2**20, 128 * 2**20)


def judge(strategy: Strategy) -> Rule:
    problem = strategy.problem
    if not problem.is_training:
        return Rule(False, "XLA's one pass is faster, and fuses with its neighbours")
    if problem.norm.has_peers:
        return Rule(False, "cuDNN's fast kernel needs the whole GPU, so could hang a collective")
    runs_alone = strategy.is_fused or problem.norm.epilogue == "none"
    is_direct = runs_alone and strategy.channels_last and not strategy.transposes
    if is_direct and (reason := _why_cudnn_wins(strategy)):
        return Rule(True, reason)
    return Rule(False, "XLA is as fast here, and can fuse it with its neighbours")


def _why_cudnn_wins(strategy: Strategy) -> str | None:
    problem, norm = strategy.problem, strategy.problem.norm
    rows, channels, size = problem.rows, problem.channels, problem.size * problem.dtype.itemsize
    if not _MIN_CHANNELS <= channels <= _MAX_CHANNELS:
        return None
    needed = _SLOW_BLOCK_VALUES * _HANDICAP ** (2 - norm.is_differentiated - strategy.is_fused)
    if rows <= _UNSPLIT_ROWS and rows * min(channels, _BLOCK_CHANNELS) >= needed:
        return "XLA's sums over so few values a channel leave most of the GPU idle"
    if norm.epilogue != "relu" or not norm.is_differentiated:
        return None
    if _UNSPLIT_ROWS < rows <= _SHORT_ROWS and channels >= _WIDE_CHANNELS and size <= _SMALL_BYTES:
        return "cuDNN takes one kernel a pass, where XLA takes five"
    if channels in _NARROW_CHANNELS and size in _NARROW_BYTES:
        return "with so few channels, cuDNN comes nearer to the memory's bandwidth"
    return None
