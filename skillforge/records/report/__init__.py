"""One HTML file that shows what happened in runs, and why each skill lived or died."""

from skillforge.records.report.page import save_figures, write_report

__all__ = ["save_figures", "write_report"]
