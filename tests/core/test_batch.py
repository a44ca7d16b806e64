import pytest
import torch

import fast_trainer as ft


def test_streams_are_keys_and_attributes():
    batch = ft.Batch(n_id=torch.arange(3), batch_size=3)
    assert (list(batch), batch.batch_size, batch["batch_size"], batch.x) == (
        ["n_id", "batch_size"],
        3,
        3,
        None,
    )
    with pytest.raises(AttributeError, match="no stream 'nid'; it has n_id, batch_size"):
        _ = batch.nid


def test_to_moves_nested_values_and_leaves_the_original():
    batch = ft.Batch(x=torch.ones(2), extra={"pair": (torch.ones(1), "text")})
    moved = batch.to("meta")
    assert (moved.x.is_meta, moved.extra["pair"][0].is_meta, moved.extra["pair"][1]) == (True, True, "text")
    assert not batch.x.is_meta
