"""An agent over HTTP: chat protocols, A2A, a session API and a console."""

from turnlog.errors import needs_extra

with needs_extra("server"):
    from turnlog.server.access import Caller
    from turnlog.server.aistio import Aistio
    from turnlog.server.app import App, create_app
    from turnlog.server.limits import Limits
    from turnlog.server.policy import Policy
    from turnlog.server.retention import Retention

__all__ = ["Aistio", "App", "Caller", "Limits", "Policy", "Retention", "create_app"]
