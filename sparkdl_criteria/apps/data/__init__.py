"""Reading users' files into validated DataFrames, and writing DataFrames to files."""
