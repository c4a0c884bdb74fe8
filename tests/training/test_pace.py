import numpy as np
import pytest

from jaxseg.training.pace import Pace


@pytest.mark.parametrize(
    ("step", "turn", "budget"), [(1, 8, 300), (1, 110, 300), (1, 110, 900), (0.005, 0.7, 60), (9, 0, 300)]
)
def test_a_timed_run_ends_on_time_on_a_simulated_clock(step, turn, budget):
    rng, pace = np.random.default_rng(0), Pace(60, seconds=budget, turn_seconds=turn, closing_seconds=10)
    now, done = 20.0, 0
    while count := pace.count(done, total := pace.total(done, now)):
        seconds = count * step * rng.uniform(0.9, 1.1) + (15 if done == 0 else 0)
        pace.record(count, seconds)
        now, done = now + seconds, done + count
        if done % 60 == 0 and done < total and pace.turn_pays(now):
            now += turn
    assert now + 10 == pytest.approx(budget, rel=0.03)


def test_a_budget_already_spent_still_takes_one_step():
    pace = Pace(60, seconds=1)
    assert pace.total(0, 5) == 1 == pace.total(1, 9)


def test_a_resumed_timed_run_keeps_its_place_in_the_schedule():
    assert Pace(60, seconds=900, guess=3000).total(2900, 880) == 3000
