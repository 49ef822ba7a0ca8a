"""Running tasks on a cluster: settings, slots, retries and cancelling."""
