"""Threads, forks, exit handling and the environment of the host process."""
