"""The end-to-end demo: real server processes on loopback, and a population that reports."""
