"""The records of the criteria over whole sequences."""

RECORDS = {}
