"""The jobs and their command line: from a user's files to a saved model or a report."""
