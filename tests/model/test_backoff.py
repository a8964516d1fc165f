from evenhand.model.backoff import Backoff


def test_a_wait_doubles_up_to_the_longest():
    waits = [Backoff(0.5, 3).after(failures) for failures in (0, 1, 2, 3, 4, 10**6)]
    assert waits == [0, 0.5, 1, 2, 3, 3]
