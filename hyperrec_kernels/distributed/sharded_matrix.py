"""A square sparse matrix whose rows are partitioned among ranks."""

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from hyperrec_kernels.distributed.partition import RowPartition, plan_exchange
from hyperrec_kernels.ops.spmm.matmul import spmm
from hyperrec_kernels.sparse import Csr, Entries, SparseMatrix


def _discard_table_values(saved: Tensor) -> Tensor:
    """The received rows are a rank's largest tensor, and backward reads only their shape."""
    return saved.new_zeros(()).expand(saved.shape) if saved.dim() == 2 else saved


class ShardedMatrix(nn.Module):
    """This rank's `local_rows` of a matrix, restricted to the columns with entries."""

    def __init__(self, partition: RowPartition, local_rows: Csr) -> None:
        super().__init__()
        self.exchange, columns = plan_exchange(partition, local_rows.columns.long())
        shape = local_rows.shape[0], sum(self.exchange.receive_counts)
        entries = Entries(local_rows.get_row_indices(), columns, local_rows.values, shape)
        self.local = SparseMatrix(entries.to_csr())

    def forward(self, x: Tensor, hop_weights: Tensor) -> Tensor:
        """`propagate` on the local table `x`, with one exchange of rows for each hop."""
        *lower_weights, highest_weight = hop_weights.unbind()
        total = highest_weight * x
        for weight in reversed(lower_weights):
            received = self.exchange(total)
            with saved_tensors_hooks(_discard_table_values, lambda saved: saved):
                total = spmm(self.local, received)
            del received
            total = total.addcmul(x, weight)
        return total
