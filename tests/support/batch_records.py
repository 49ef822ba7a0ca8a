"""The records of the criteria over the whole batch."""

RECORDS = {}
