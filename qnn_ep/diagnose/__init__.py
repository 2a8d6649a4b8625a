"""Tools that say which node is at fault. They take their facts from real sessions."""

from qnn_ep.diagnose.comparison import Comparison, compare
from qnn_ep.diagnose.explanation import Explanation, explain
from qnn_ep.diagnose.profiling import Profile, profile
from qnn_ep.diagnose.reporting import Report, report

__all__ = [
    "Comparison",
    "Explanation",
    "Profile",
    "Report",
    "compare",
    "explain",
    "profile",
    "report",
]
