from autosched.search import Curve


def curve(latencies):
    made = Curve()
    for latency in latencies:
        made.add(latency)
    return made


def test_gain_grows_with_time_and_progress_and_shrinks_with_trials():
    flat = curve([1.0] * 40).expected_gain()
    assert curve([10.0] * 40).expected_gain() > flat > curve([1.0] * 80).expected_gain() > 0
    assert curve([1.5] * 30 + [1.0] * 10).expected_gain() > 2 * flat
    assert curve([1.0] * 40).expected_gain(awaited=16) < flat


def test_convergence_is_a_hundred_trials_without_progress():
    assert curve([2.0] + [1.0] * 101).has_converged
    assert curve([1.0] * 60 + [0.995] * 60).has_converged
    assert not curve([1.0] * 60 + [0.98] * 60).has_converged
    assert not curve([1.0] * 100).has_converged
    assert not curve([None] * 150 + [1.0]).has_converged
