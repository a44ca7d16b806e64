"""The defaults that `train`, `simulate` and `partition` share."""

from typing import Any

EPOCHS, HIDDEN, DROPOUT = 30, 128, 0.5
FANOUTS_HELP = (
    "neighbours drawn at each hop, from the seeds outwards, one a layer; -1 takes all "
    "(default: 15,10,5; subgraphs: 200)"
)
BATCH_SIZE_HELP = "examples a step, over all ranks (default: 1024, less on small graphs; subgraphs: 32)"
FUSE = ("auto", "on", "off")
FUSE_HELP = "sum the outermost hop where its rows are stored: auto (where that is exact), on or off"

# A small graph would otherwise get too few updates to learn anything.
_LEAST_STEPS, _LEAST_BATCH = 8, 32


def sampling_options(config: Any, subgraphs: bool, num_training: int) -> dict[str, Any]:
    """A config's `fanouts` and `batch_size`, or their defaults for the dataset."""
    # Each subgraph is sampled by itself, and what matters is who is next to a member: few, wide hops.
    fanouts, batch_size = ((200,), 32) if subgraphs else ((15, 10, 5), 1024)
    while batch_size > _LEAST_BATCH and num_training < _LEAST_STEPS * batch_size:
        batch_size //= 2
    return {"fanouts": config.fanouts or fanouts, "batch_size": config.batch_size or batch_size}
