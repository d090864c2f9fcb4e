"""Counts words. An example of a tool, on argparse, that asks for consent and reports its usage."""

import argparse
import os
import sys
from collections import Counter
from pathlib import Path

from client_sdk.embedding import Telemetry

telemetry = Telemetry(
    Path(__file__).with_name("telemetry.toml"),
    os.environ.get("WORDCOUNT_AGGREGATOR", "http://127.0.0.1:8470"),
    command="wordcount --telemetry",
    segments={"os": sys.platform},
)


@telemetry.wrap
def main() -> None:
    parser = argparse.ArgumentParser(description="Counts words.")
    parser.add_argument("file", nargs="?", type=argparse.FileType(encoding="utf-8"), default="-")
    parser.add_argument("--top", type=int, metavar="N", help="list the N most common words")
    parser.add_argument("--telemetry", choices=telemetry.ACTIONS, help="set or show it")
    options = parser.parse_args()
    if options.telemetry:
        return print(telemetry.manage(options.telemetry))

    words = Counter(word for line in options.file for word in line.lower().split())
    print(words.total(), "words")
    for word, count in words.most_common(options.top or 0):
        print(f"{count:7} {word}")
    telemetry.record(read_stdin=options.file is sys.stdin, used_top=bool(options.top))


if __name__ == "__main__":
    main()
