"""Training on several ranks: process groups, and the sharded form of each layer."""

from hyperrec_kernels.distributed.parallelize import (
    ModelSharding,
    allow_sharding,
    get_sharding,
    parallelize_model,
)
from hyperrec_kernels.distributed.partition import RowPartition
from hyperrec_kernels.distributed.process_group import (
    ProcessGroup,
    across_ranks,
    get_local_rank,
    get_process_group,
    is_under_torchrun,
    use_process_group,
)

__all__ = [
    "ModelSharding",
    "ProcessGroup",
    "RowPartition",
    "across_ranks",
    "allow_sharding",
    "get_local_rank",
    "get_process_group",
    "get_sharding",
    "is_under_torchrun",
    "parallelize_model",
    "use_process_group",
]
