"""Sites as people and programs read them: text, JSON, scalars and a web page."""

from inductor_ext.reporting.report import Report

__all__ = ["Report"]
