"""Calls MODULE FUNCTION with the JSON arguments on stdin, and prints the result as JSON."""

import json
import sys
from contextlib import redirect_stdout
from importlib import import_module

module_name, function_name = sys.argv[1:]
with redirect_stdout(sys.stderr):
    function = getattr(import_module(f".{module_name}", __package__), function_name)
    result = function(**json.load(sys.stdin))
json.dump(result, sys.stdout)
