FACTOR = 1


def current():
    return FACTOR
