"""Writes trained policies as SavedModel, LiteRT and ONNX files."""

from tfa_ppo import _lazy as lazy

__all__ = ["Export", "export_run"]

FORMATS = ("saved_model", "litert", "onnx")

__getattr__ = lazy.exports(
    __name__, {"Export": "_writer", "export_agents": "_writer", "export_run": "_writer"}
)
