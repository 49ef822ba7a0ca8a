"""The records of the criteria that are one formula and that BigDL lacks."""

RECORDS = {}
