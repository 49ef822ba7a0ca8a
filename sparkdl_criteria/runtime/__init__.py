"""What every kernel stands on: compilation, the disk cache, threads, vector maths and array checks."""
