"""Side-by-side benchmarks of twocoins and its peers. README.md describes the method."""
