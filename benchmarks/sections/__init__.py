"""A section is a function that takes a BenchmarkContext and yields ResultRows."""
