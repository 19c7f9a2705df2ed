"""Table input from files, directories, streams and data frames."""
