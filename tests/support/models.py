"""Short ways to build containers."""

import sparkdl_criteria as sdc


def branches(kind, *layers):
    container = kind()
    for layer in layers:
        container.add(layer)
    return container


def chain(*layers):
    return branches(sdc.Sequential, *layers)
