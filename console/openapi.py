"""Prints the session API's OpenAPI document, from which the console's types are generated."""

import json

from turnlog.server.api import OPERATIONS
from turnlog.server.api.openapi import describe

print(json.dumps(describe(OPERATIONS)))
