"""An airline's service desk. It uses `TURNLOG_MODEL`, or else a script."""

import os

from .desk import service_desk
from .script import Script
from .systems import Airline

agent = service_desk(os.environ.get("TURNLOG_MODEL") or Script(), Airline())
