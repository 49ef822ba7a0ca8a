"""What turns a formula into a criterion: binding a batch, totals, masks and the shared loops."""
