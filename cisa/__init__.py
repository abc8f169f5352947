"""Continually improving stream analysis: real-time intrusion detection."""

lazy from cisa.api.functions import AnalysisResult, analyze, read_connections
lazy from cisa.errors import CisaError

__all__ = ["AnalysisResult", "CisaError", "analyze", "read_connections"]
__version__ = "0.1.0"
