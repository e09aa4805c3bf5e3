"""An agent as a data plane of Aistio, the control plane of AgentScope."""

from turnlog.server.aistio.data_plane import Aistio

__all__ = ["Aistio"]
