"""Choose combinations of factors so that each pair of values is in one of them."""

import itertools
import random

_CANDIDATES = 30  # combinations that are drawn for each one that is kept
_DRAWS = 300  # after which a pair counts as impossible


def pairwise(factors, paired, is_valid, seed):
    """Valid combinations, as dicts. They hold each value of every factor, and each valid pair among those `paired`."""
    draw = random.Random(seed)

    def parts(case):
        singles = [((name, value),) for name, value in case.items()]
        return {*singles, *itertools.combinations([(name, case[name]) for name in paired], 2)}

    def completions(part):
        cases = ({name: draw.choice(values) for name, values in factors.items()} | dict(part) for _ in range(_DRAWS))
        return list(itertools.islice(filter(is_valid, cases), _CANDIDATES))

    values = {name: [(name, value) for value in each] for name, each in factors.items()}
    pairs = [
        pair
        for one, other in itertools.combinations(paired, 2)
        for pair in itertools.product(values[one], values[other])
    ]
    wanted = [*pairs, *((value,) for each in values.values() for value in each)]
    draw.shuffle(wanted)
    missing = set(wanted)
    for part in wanted:
        if part in missing and (cases := completions(part)):
            best = max(cases, key=lambda case: len(parts(case) & missing))
            missing -= parts(best)
            yield best
