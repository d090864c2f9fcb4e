"""The code between a true value and a randomized answer. A privacy review starts here."""
