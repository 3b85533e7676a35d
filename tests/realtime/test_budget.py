"""`LatencyBudget` converts a time per frame into a solver step count."""

from dbrefocus.realtime.budget import LatencyBudget


def compute_frame_time_s(step_count, load=1):
    """Return 4 ms plus 1 ms per step, scaled by the machine's `load`."""
    return load * (0.004 + 0.001 * step_count)


def test_step_count_adapts_to_load():
    budget = LatencyBudget(
        budget_s=0.0205, min_step_count=2, max_step_count=30, measure_frame_s=compute_frame_time_s
    )
    for load, expected_step_count in ((1, 14), (1.05, 14), (2, 5), (20, 2), (1, 14), (0.1, 30)):
        for _ in range(16):
            budget.record_frame_time(compute_frame_time_s(budget.step_count, load))
        assert budget.step_count == expected_step_count
