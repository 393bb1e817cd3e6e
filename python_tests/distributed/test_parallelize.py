"""What `parallelize_model` keeps and refuses. None of these cases communicates."""

import pytest
import torch
from small_runs import build_small_data

import hyperrec_kernels as hk
from hyperrec_kernels.distributed import (
    ProcessGroup,
    allow_sharding,
    parallelize_model,
    use_process_group,
)

LAST_OF_THREE = ProcessGroup(rank=2, world_size=3)


class Factorization(hk.models.Model):
    def __init__(self, interactions, config=None):
        super().__init__(interactions, config)
        self.embeddings = torch.nn.Parameter(torch.randn(sum(interactions.shape), 2))
        self.mixer = torch.nn.Parameter(torch.randn(5, 2))


def create_shardable_model(table_names):
    model_class = allow_sharding(type("Shardable", (Factorization,), {"table_names": table_names}))
    return model_class(build_small_data().train)


def test_a_rank_keeps_its_shard_of_each_block_and_all_of_a_dense_parameter():
    model = create_shardable_model(("embeddings",))
    parameter, full_table = model.embeddings, model.embeddings.detach().clone()
    with use_process_group(LAST_OF_THREE):
        assert parallelize_model(parallelize_model(model)) is model
    assert model.embeddings is parameter
    assert torch.equal(parameter, torch.cat([full_table[16:24], full_table[24 + 40 :]]))
    assert model.mixer.shape == (5, 2)
    with pytest.raises(ValueError, match=r"sharded over 3 ranks; use it inside across_ranks"):
        hk.fit(model, build_small_data())


def test_a_single_process_changes_nothing():
    model = parallelize_model(Factorization(build_small_data().train))
    assert (type(model.head), len(model.embeddings)) == (hk.nn.RankingHead, 84)


def test_a_subclass_of_a_built_in_model_is_not_sharded_without_permission():
    model = type("Variant", (hk.models.LightGCN,), {})(build_small_data().train)
    with use_process_group(LAST_OF_THREE), pytest.raises(ValueError, match="allow_sharding"):
        hk.fit(model, build_small_data())


@pytest.mark.parametrize(
    ("table_names", "message"),
    [((), "table_names is empty"), (("embeddings", "mixer"), "one of 24, 60, 84 rows")],
)
def test_invalid_table_names_are_refused_before_any_change(table_names, message):
    model = create_shardable_model(table_names)
    with use_process_group(LAST_OF_THREE), pytest.raises(ValueError, match=message):
        parallelize_model(model)
    assert len(model.embeddings) == 84


def test_a_subclass_of_a_layer_has_no_sharded_form():
    model = create_shardable_model(("embeddings",))
    model.head = type("CustomHead", (hk.nn.RankingHead,), {})(24, 60)
    with use_process_group(LAST_OF_THREE), pytest.raises(ValueError, match="CustomHead has no"):
        parallelize_model(model)
