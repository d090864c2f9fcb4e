"""The ways in which a benchmark section ends early."""


class SectionSkippedError(Exception):
    """A program or data file that the section requires is missing."""


class BenchmarkError(Exception):
    """The measured operation failed, so its result is invalid."""
