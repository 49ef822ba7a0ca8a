"""Running tasks on a cluster: settings, slots, errors, warnings and cancelling."""
