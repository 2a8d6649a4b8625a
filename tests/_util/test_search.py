from hypothesis import given, settings
from hypothesis import strategies as st

from qnn_ep._util.search import Budget, minimize


@settings(derandomize=True, deadline=None)
@given(st.sets(st.integers(0, 199), min_size=1, max_size=5))
def test_finds_exactly_the_cause_and_repeats_no_attempt(cause):
    tried = []

    def fails(items):
        tried.append(tuple(items))
        return cause <= set(items)

    found = minimize(range(200), fails)
    assert (found.items, found.complete) == (sorted(cause), True)
    assert found.attempts == len(tried) == len(set(tried))
    assert () not in tried


def test_neighbours_among_thousands_take_few_attempts():
    found = minimize(range(2000), lambda items: {700, 701, 703} <= set(items))
    assert found.items == [700, 701, 703]
    assert found.attempts <= 25


def test_a_spent_budget_returns_a_list_that_still_fails():
    found = minimize(range(1000), lambda items: 3 in items, Budget(attempts=2))
    assert (found.items, found.attempts, found.complete) == (list(range(250)), 2, False)
    assert minimize([1, 2], lambda items: True, Budget(seconds=0)).items == [1, 2]
