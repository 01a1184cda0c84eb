import numpy as np
import pytest

from kvrelay.engine.expert_parallel.placement import ROUTE_COLUMNS, imbalance, initial_placement, rebalanced, routes


@pytest.mark.parametrize("seed", range(40))
def test_every_expert_keeps_a_slot_and_has_at_most_a_copy_for_each_rank(seed):
    dice = np.random.default_rng(seed)
    experts, ranks = dice.integers(2, 40), dice.integers(2, 9)
    slots = min(experts, -(-experts // ranks) + dice.integers(3))
    placement = initial_placement(experts, ranks, slots)
    assert all(len(set(rank)) == slots for rank in placement)
    for _ in range(3):
        assert set(placement.flat) == set(range(experts))
        loads = dice.zipf(1.5, experts).clip(max=10**6) * dice.integers(2, size=experts)
        placement = rebalanced(placement, loads)
        assert placement.shape == (ranks, slots)
        assert np.bincount(placement.ravel()).max() <= ranks


def test_skewed_loads_of_deepseek_v3_become_even_and_then_nothing_moves():
    loads = (10_000 * np.random.default_rng(0).lognormal(0, 0.8, 256)).astype(np.int64)
    before = initial_placement(256, 32, 9)
    after = rebalanced(before, loads)
    assert imbalance(before, loads) > 1.5
    assert imbalance(after, loads) < 1.03
    assert (before != after).mean() < 0.5
    assert np.array_equal(rebalanced(after, loads), after)


def test_an_expert_that_takes_more_than_a_ranks_share_gets_the_spare_slots():
    loads = np.array([10, 10, 10, 10, 10, 10, 10, 400])
    assert (rebalanced(initial_placement(8, 4, 3), loads) == 7).sum(1).tolist() == [1, 1, 1, 1]


def test_routes_lead_to_the_experts_slots_in_equal_shares_and_replicas_start_apart():
    placement = np.array([[0, 1, 2], [2, 3, 0]])
    table = routes(placement, first_copy=0)
    assert (placement.flat[table] == np.arange(4)[:, None]).all()
    assert np.bincount(table.ravel()).tolist() == [ROUTE_COLUMNS // share for share in (2, 1, 2, 2, 1, 2)]
    assert [routes(placement, first_copy=replica)[0, 0] for replica in (0, 1)] == [0, 5]
